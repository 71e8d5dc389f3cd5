// Seeded test data.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "kernels/backend.h"
#include "kernels/host/thread_pool.h"

namespace outrider::kernels::selftest {

struct Table {
  Table() = default;
  Table(int rows, int columns) : num_rows(rows), width(columns), values(static_cast<size_t>(rows) * columns) {}

  [[nodiscard]] std::span<float> row(int index) { return std::span(values).subspan(offset(index), width); }
  [[nodiscard]] std::span<const float> row(int index) const { return std::span(values).subspan(offset(index), width); }
  [[nodiscard]] Table pick(std::span<const int> rows) const;
  [[nodiscard]] Table slice(int first_row, int count) const;
  [[nodiscard]] Table columns(int first_column, int count) const;
  void append(const Table& other);

  int num_rows = 0;
  int width = 0;
  std::vector<float> values;

 private:
  [[nodiscard]] size_t offset(int index) const { return static_cast<size_t>(index) * width; }
};

// first, first + 1, ...
std::vector<int> counting(int first, int count);

// The standard library's distributions differ between its makers, and a seed must replay anywhere.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t bits() { return mix_bits(state_ += 0x9E3779B97F4A7C15ULL); }
  int below(int limit) { return static_cast<int>(bits() % limit); }
  float between(float low, float high) { return low + (high - low) * static_cast<float>(bits() >> 40U) * 0x1p-24F; }
  float normal();  // nearly: the sum of four uniform values

  std::vector<float> normals(int count, float mean, float deviation);
  std::vector<int> permutation(int count);
  // Normal values that FP16 holds exactly, so that every backend gets the same input. Rows take the scales in turn.
  Table activations(int num_rows, int width, const std::vector<float>& scales = {1});

 private:
  uint64_t state_;
};

// Random blocks whose outputs have about `gain` times the spread of their inputs. They lie at odd addresses.
class RandomMatrix {
 public:
  RandomMatrix(MatrixSpec spec, Random& random, ThreadPool& pool, float gain = 1);

  [[nodiscard]] const MatrixSpec& spec() const { return spec_; }
  [[nodiscard]] std::span<const HostRows> rows() const { return rows_; }

 private:
  MatrixSpec spec_;
  std::vector<std::unique_ptr<std::byte[]>> storage_;  // NOLINT(*-avoid-c-arrays): a vector would zero a gigabyte
  std::vector<HostRows> rows_;
};

}  // namespace outrider::kernels::selftest
