#include "kernels/host/host_backend.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace outrider::kernels {
namespace {

size_t whole_granules(size_t num_bytes) {
  return (num_bytes + kRegionGranuleBytes - 1) / kRegionGranuleBytes * kRegionGranuleBytes;
}

[[noreturn]] void throw_memory_error(const std::string& action, size_t num_bytes) {
  const std::string reason = std::generic_category().message(errno);
  throw BackendError("cannot " + action + " " + std::to_string(num_bytes >> 20U) + " MiB of host memory: " + reason);
}

class HostRegion final : public Region {
 public:
  // One spare granule lets the range start on a huge page.
  explicit HostRegion(size_t max_bytes)
      : max_bytes_(whole_granules(max_bytes)),
        mapping_(mmap(nullptr, max_bytes_ + kRegionGranuleBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    if (mapping_ == MAP_FAILED) throw_memory_error("reserve", max_bytes_);
    madvise(mapping_, max_bytes_ + kRegionGranuleBytes, MADV_HUGEPAGE);  // only advice, so it may fail
  }
  ~HostRegion() override { munmap(mapping_, max_bytes_ + kRegionGranuleBytes); }

  [[nodiscard]] std::byte* data() const override {
    const auto address = reinterpret_cast<uintptr_t>(mapping_);
    return static_cast<std::byte*>(mapping_) + (whole_granules(address) - address);
  }

  void resize(size_t num_bytes) override {
    const size_t wanted = whole_granules(num_bytes);
    if (wanted > max_bytes_) throw BackendError("a region cannot grow past its reservation");
    if (wanted > backed_bytes_) {
      const size_t gained = wanted - backed_bytes_;
      if (mprotect(data() + backed_bytes_, gained, PROT_READ | PROT_WRITE) != 0) throw_memory_error("allocate", gained);
    } else if (wanted < backed_bytes_) {
      const size_t lost = backed_bytes_ - wanted;
      if (madvise(data() + wanted, lost, MADV_DONTNEED) != 0 || mprotect(data() + wanted, lost, PROT_NONE) != 0) {
        throw_memory_error("release", lost);
      }
    }
    backed_bytes_ = wanted;
  }

 private:
  size_t max_bytes_;
  void* mapping_;
  size_t backed_bytes_ = 0;
};

}  // namespace

void check_matrix_spec(const MatrixSpec& spec) {
  if (spec.parts.empty() || spec.parts.size() > kMaxMatrixParts || spec.num_experts < 1) {
    throw BackendError("a matrix needs 1 to " + std::to_string(kMaxMatrixParts) + " parts and at least one expert");
  }
  if (spec.gated && (spec.parts.size() != 2 || spec.parts[0].num_outputs != spec.parts[1].num_outputs)) {
    throw BackendError("a gated matrix needs two parts of one size");
  }
  for (const MatrixPart& part : spec.parts) {
    const DTypeInfo info = dtype_info(part.type);
    const int multiple = std::max(info.block_values, 8);
    if (part.num_outputs < 1 || spec.num_inputs < 1 || spec.num_inputs % multiple != 0) {
      throw BackendError("cannot run a " + std::string(info.name) + " matrix of " + std::to_string(part.num_outputs) +
                         " rows of " + std::to_string(spec.num_inputs) + " values: a row must be a multiple of " +
                         std::to_string(multiple));
    }
  }
}

void check_attention_shape(const AttentionShape& shape) {
  if (shape.head_size < 8 || shape.head_size % 8 != 0) {
    throw BackendError("attention head size " + std::to_string(shape.head_size) + " is not a multiple of 8");
  }
  if (shape.num_kv_heads < 1 || shape.num_heads % shape.num_kv_heads != 0) {
    throw BackendError("the number of attention heads is not a multiple of the number of KV heads");
  }
}

void check_delta_net_shape(const DeltaNetShape& shape) {
  if (shape.num_key_heads < 1 || shape.num_value_heads < 1 || shape.head_size < 1 || shape.conv_taps < 1) {
    throw BackendError("a delta net needs at least one head and one convolution tap");
  }
}

std::unique_ptr<Region> HostBackend::reserve(size_t max_bytes) { return std::make_unique<HostRegion>(max_bytes); }

void HostBackend::upload(void* destination, std::span<const std::byte> source) {
  std::copy(source.begin(), source.end(), static_cast<std::byte*>(destination));
}

void HostBackend::download(std::span<std::byte> destination, const void* source) {
  std::copy_n(static_cast<const std::byte*>(source), destination.size(), destination.begin());
}

void HostBackend::prepare(const StepLimits& limits, std::byte* /*workspace*/) {
  limits_ = limits;
  last_sampled_.assign(limits.max_runs, 0);
  results_.clear();
}

void HostBackend::set_step(const StepLayout& layout) {
  if (layout.num_rows() > limits_.max_rows || std::ssize(layout.runs) > limits_.max_runs ||
      std::ssize(layout.output_rows) > limits_.max_outputs) {
    throw BackendError("the step is larger than the backend was prepared for");
  }
  step_ = layout;
  auto token = step_.tokens.begin();
  for (const Run& run : step_.runs) {
    std::replace(token, token + run.num_rows, kLastSampled, last_sampled_.at(run.slot));
    token += run.num_rows;
  }
}

void HostBackend::sample(float* logits, std::span<const SampleRequest> requests) {
  if (requests.size() != step_.output_rows.size()) throw BackendError("each output row needs one sample request");
  if (results_.size() >= kMaxQueuedSteps) throw BackendError("too many steps wait to be collected");
  std::vector<SampleResult> results(requests.size());
  pool_.for_each(static_cast<int>(requests.size()), [&](int i) {
    const std::span row(row_at(logits, i, limits_.vocab_size), limits_.vocab_size);
    results[i] = sample_row(row, requests[i], last_sampled_.at(requests[i].settings.slot));
  });
  for (size_t i = 0; i < requests.size(); ++i) last_sampled_[requests[i].settings.slot] = results[i].chosen.token;
  results_.push_back(std::move(results));
}

std::vector<SampleResult> HostBackend::collect() {
  if (results_.empty()) throw BackendError("there is no step to collect");
  std::vector<SampleResult> results = std::move(results_.front());
  results_.pop_front();
  return results;
}

}  // namespace outrider::kernels
