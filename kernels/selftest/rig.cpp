#include "kernels/selftest/rig.h"

#include <algorithm>

#include "kernels/host/host_backend.h"
#include "kernels/reference/dequantize.h"

namespace outrider::kernels::selftest {
namespace {

constexpr size_t kRegionBytes = size_t{4} << 30U;
constexpr size_t kGuardBytes = 256;
constexpr std::byte kPoison{0xFF};  // a NaN in every floating-point type

size_t rows_bytes(const Buffer& buffer, int num_rows) { return dtype_bytes(buffer.type, buffer.width) * num_rows; }

}  // namespace

void Rig::prepare(StepLimits limits, Launch launch) {
  limits.max_runs = std::max(limits.max_runs, 1);
  limits.max_outputs = std::max(limits.max_outputs, 1);
  limits.max_context_tokens = std::max(limits.max_context_tokens, limits.max_rows);
  if (limits.max_matrix_inputs == 0) limits.max_matrix_inputs = 256;
  if (limits.vocab_size == 0) limits.vocab_size = 256;
  limits_ = limits;
  launch_ = launch;
  region_ = backend_.reserve(kRegionBytes);
  backend_.prepare(limits_, allocate("the workspace", backend_.workspace_bytes(limits_).device));
}

std::byte* Rig::allocate(const std::string& name, size_t num_bytes) {
  // A region grows by a new mapping, and compute-sanitizer reports a bulk copy that spans two as out of bounds. So a
  // buffer that does not fit the memory already there starts with the new.
  const size_t needed_bytes = aligned_bytes(num_bytes) + kGuardBytes;
  const size_t backed_bytes = (used_bytes_ + kRegionGranuleBytes - 1) / kRegionGranuleBytes * kRegionGranuleBytes;
  if (used_bytes_ + needed_bytes > backed_bytes) used_bytes_ = backed_bytes;
  std::byte* data = region_->data() + used_bytes_;
  used_bytes_ += needed_bytes;
  region_->resize(used_bytes_);
  add_guard(name, data + num_bytes);
  return data;
}

void Rig::add_guard(const std::string& name, std::byte* at) {
  backend_.upload(at, std::vector(kGuardBytes, kPoison));
  guards_.push_back({name, at});
}

std::vector<std::string> Rig::overrun_allocations() {
  std::vector<std::string> names;
  std::vector<std::byte> found(kGuardBytes);
  for (const Guard& guard : guards_) {
    backend_.download(found, guard.data);
    if (found != std::vector(kGuardBytes, kPoison)) names.push_back(guard.name);
  }
  return names;
}

const Matrix& Rig::load(const RandomMatrix& matrix) {
  std::byte* storage = allocate("a matrix", backend_.matrix_bytes(matrix.spec()));
  matrices_.push_back(backend_.load_matrix(matrix.spec(), matrix.rows(), storage));
  return *matrices_.back();
}

const std::byte* Rig::upload(std::span<const std::byte> bytes) {
  if (bytes.empty()) return nullptr;
  std::byte* data = allocate("a vector of constants", bytes.size());
  backend_.upload(data, bytes);
  return data;
}

const float* Rig::constants(std::span<const float> values) {
  return reinterpret_cast<const float*>(upload(std::as_bytes(values)));
}

const TokenId* Rig::token_ids(std::span<const TokenId> ids) {
  return reinterpret_cast<const TokenId*>(upload(std::as_bytes(ids)));
}

Buffer Rig::make_buffer(const std::string& name, int num_rows, int width, DType type) {
  Buffer buffer{.width = width, .type = type};
  buffer.data = allocate(name + " of width " + std::to_string(width), rows_bytes(buffer, num_rows));
  poison(buffer, num_rows);
  return buffer;
}

Buffer Rig::constant_rows(const Table& table) {
  const Buffer buffer = make_buffer("constant rows", table.num_rows, table.width, backend_.activation_type());
  write(buffer, table);
  return buffer;
}

Buffer Rig::activation_buffer(int width) {
  return make_buffer("activations", limits_.max_rows, width, backend_.activation_type());
}

Buffer Rig::logits_buffer() { return make_buffer("logits", limits_.max_outputs, limits_.vocab_size, DType::kF32); }

StreamBuffers Rig::stream_buffers(std::span<const float> norm_weight, bool has_tap) {
  const auto width = static_cast<int>(norm_weight.size());
  const Buffer residual = make_buffer("the residual", limits_.max_rows, width, DType::kF32);
  const Buffer normed = activation_buffer(width);
  StreamBuffers buffers{residual, normed, {residual.floats(), normed.activations(), constants(norm_weight), kEpsilon}};
  if (has_tap) {
    buffers.taps = activation_buffer(3 * width);
    buffers.stream.tap = {buffers.taps.data + rows_bytes(normed, 1)};
    buffers.stream.tap_stride = buffers.taps.width;
  }
  return buffers;
}

// Guards stand where a real pool has the other layers' shares.
PoolView Rig::pool(int num_items, size_t item_bytes) {
  const size_t stride_bytes = item_bytes + kGuardBytes;
  const PoolView view{allocate("a pool", stride_bytes * num_items), stride_bytes};
  for (int item = 0; item < num_items; ++item) {
    add_guard("pool item " + std::to_string(item), pool_item<std::byte>(view, item) + item_bytes);
  }
  return view;
}

void Rig::write(const Buffer& buffer, const Table& table) {
  if (buffer.type == DType::kF32) return backend_.upload(buffer.data, std::as_bytes(std::span(table.values)));
  std::vector<uint16_t> halves(table.values.size());
  std::ranges::transform(table.values, halves.begin(), float_to_f16);
  backend_.upload(buffer.data, std::as_bytes(std::span(halves)));
}

void Rig::poison(const Buffer& buffer, int num_rows) {
  backend_.upload(buffer.data, std::vector(rows_bytes(buffer, num_rows), kPoison));
}

Table Rig::read(const Buffer& buffer, int num_rows) {
  std::vector<std::byte> bytes(rows_bytes(buffer, num_rows));
  backend_.download(bytes, buffer.data);
  Table table(num_rows, buffer.width);
  dequantize(buffer.type, bytes.data(), table.values);
  return table;
}

void Rig::start_step(const StepLayout& layout, const std::function<void()>& ops, int replay_key) {
  backend_.set_step(layout);
  if (launch_ == Launch::kReplayed) return backend_.replay(replay_key, ops);
  ops();
}

void Rig::run_step(const StepLayout& layout, const std::function<void()>& ops, int replay_key) {
  start_step(layout, ops, replay_key);
  if (layout.is_drafting) return;
  backend_.sample(nullptr, {});
  if (!backend_.collect().empty()) throw BackendError("a step without output rows gave samples");
}

StepLayout fresh_runs(const std::vector<int>& lengths) {
  StepLayout layout;
  int num_pages = 0;
  for (const int length : lengths) {
    layout.runs.push_back({.num_rows = length, .slot = static_cast<int>(layout.runs.size()), .first_page = num_pages});
    layout.tokens.resize(layout.tokens.size() + length);
    num_pages += (length + kPageTokens - 1) / kPageTokens;
  }
  layout.pages = counting(0, num_pages);
  return layout;
}

}  // namespace outrider::kernels::selftest
