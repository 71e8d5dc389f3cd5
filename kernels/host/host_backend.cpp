#include "kernels/host/host_backend.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "kernels/cache_types.h"

namespace outrider::kernels {
namespace {

size_t whole_granules(size_t num_bytes) {
  return (num_bytes + kRegionGranuleBytes - 1) / kRegionGranuleBytes * kRegionGranuleBytes;
}

[[noreturn]] void throw_memory_error(const std::string& action, size_t num_bytes) {
  const std::string reason = std::generic_category().message(errno);
  throw OutOfMemory("cannot " + action + " " + std::to_string(num_bytes >> 20U) + " MiB of host memory: " + reason);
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

  size_t resize(size_t num_bytes) override {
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
    return backed_bytes_;
  }

  void commit() override {
    constexpr size_t kSmallestPageBytes = 4096;
    volatile std::byte* bytes = data();
    for (size_t offset = 0; offset < backed_bytes_; offset += kSmallestPageBytes) {
      const std::byte value = bytes[offset];
      bytes[offset] = value;
    }
  }

 private:
  size_t max_bytes_;
  void* mapping_;
  size_t backed_bytes_ = 0;
};

void check_verification(std::span<const SampleRequest> requests) {
  for (size_t i = 0; i < requests.size(); ++i) {
    const SampleSettings& settings = requests[i].settings;
    if (settings.draft_index > kMaxDrafts || settings.num_counted_drafts > settings.draft_index) {
      throw BackendError("a sample request names a draft that cannot exist");
    }
    if (settings.draft_index > 0 && (i == 0 || requests[i - 1].settings.slot != settings.slot)) {
      throw BackendError("a draft's sample request must follow one for the same slot");
    }
  }
}

}  // namespace

void check_matrix_spec(const MatrixSpec& spec) {
  if (spec.parts.empty() || spec.parts.size() > kMaxMatrixParts || spec.num_experts < 1) {
    throw BackendError("a matrix needs 1 to " + std::to_string(kMaxMatrixParts) + " parts and at least one expert");
  }
  if (spec.gated && (spec.parts.size() != 2 || spec.parts[0].num_outputs != spec.parts[1].num_outputs)) {
    throw BackendError("a gated matrix needs two parts of one size");
  }
  if (spec.gated && spec.activation == Activation::kExactGelu) throw BackendError("exact GELU cannot gate a matrix");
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
  check_cache_types(shape);
}

void check_delta_net_shape(const DeltaNetShape& shape) {
  if (shape.num_key_heads < 1 || shape.num_value_heads < 1 || shape.head_size < 1 || shape.conv_taps < 1) {
    throw BackendError("a delta net needs at least one head and one convolution tap");
  }
  if (shape.max_drafts < 0 || shape.max_drafts > kMaxDrafts) {
    throw BackendError("a delta net can log up to " + std::to_string(kMaxDrafts) + " drafts");
  }
}

void check_logged_drafts(const DeltaNetShape& shape, const StepLayout& step) {
  for (const Run& run : step.runs) {
    const int room = run.num_rows > kInvariantRows ? 0 : shape.max_drafts;
    if (run.num_drafts > std::min(room, run.num_rows - 1) || run.num_accepted_drafts > room) {
      throw BackendError("a run of " + std::to_string(run.num_rows) + " rows cannot log " +
                         std::to_string(run.num_drafts) + " drafts and fold " +
                         std::to_string(run.num_accepted_drafts) + " in a state with room for " +
                         std::to_string(shape.max_drafts));
    }
  }
}

std::unique_ptr<Region> HostBackend::reserve(size_t max_bytes) { return std::make_unique<HostRegion>(max_bytes); }

void HostBackend::upload(void* destination, std::span<const std::byte> source) {
  std::copy(source.begin(), source.end(), static_cast<std::byte*>(destination));
}

void HostBackend::download(std::span<std::byte> destination, const void* source) {
  std::copy_n(static_cast<const std::byte*>(source), destination.size(), destination.begin());
}

void HostBackend::copy(void* destination, const void* source, size_t num_bytes) {
  std::copy_n(static_cast<const std::byte*>(source), num_bytes, static_cast<std::byte*>(destination));
}

void HostBackend::prepare(const StepLimits& limits, std::byte* workspace) {
  adapter_workspace_ = {limits, workspace};
  limits_ = limits;
  slots_.assign(limits.max_runs, {});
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
    if (step_.is_drafting && run.num_rows > kInvariantRows)
      throw BackendError("a run is too long for a drafter's pass");
    const Slot& slot = slots_.at(run.slot);
    for (const auto end = token + run.num_rows; token != end; ++token) {
      if (*token < 0)
        *token = *token == kLastSampled ? slot.last_sampled : slot.drafts.at(draft_token(1) - *token).token;
    }
  }
}

SampleRequest HostBackend::with_slot_counts(SampleRequest request) const {
  const auto count = [&](TokenId token) {
    const auto found = std::ranges::find(request.adjustments, token, &TokenAdjustment::token);
    if (found == request.adjustments.end()) {
      request.adjustments.push_back({.token = token, .count = 1});
    } else {
      ++found->count;
    }
  };
  const SampleSettings& settings = request.settings;
  const Slot& slot = slots_.at(settings.slot);
  if (settings.count_last_sampled) count(slot.last_sampled);
  for (int i = settings.draft_index - settings.num_counted_drafts; i < settings.draft_index; ++i) {
    count(slot.drafts[i].token);
  }
  return request;
}

void HostBackend::sample(float* logits, std::span<const SampleRequest> requests) {
  if (step_.is_drafting) throw BackendError("a drafter's pass does not end with sampling");
  if (requests.size() != step_.output_rows.size()) throw BackendError("each output row needs one sample request");
  if (results_.size() >= kMaxQueuedSteps) throw BackendError("too many steps wait to be collected");
  check_verification(requests);
  std::vector<SampleResult> results(requests.size());
  pool_.for_each(static_cast<int>(requests.size()), [&](int i) {
    const std::span row(row_at(logits, i, limits_.vocab_size), limits_.vocab_size);
    results[i] = sample_row(row, with_slot_counts(requests[i]));
  });
  for (size_t i = 0; i < requests.size(); ++i) {
    const SampleSettings& settings = requests[i].settings;
    if (settings.draft_index > 0) {
      results[i].stands = results[i - 1].stands && results[i - 1].chosen.token == step_.tokens[step_.output_rows[i]];
    }
    if (results[i].stands && settings.scored_token < 0) slots_[settings.slot].last_sampled = results[i].chosen.token;
  }
  results_.push_back(std::move(results));
}

std::vector<SampleResult> HostBackend::collect() {
  if (results_.empty()) throw BackendError("there is no step to collect");
  std::vector<SampleResult> results = std::move(results_.front());
  results_.pop_front();
  return results;
}

}  // namespace outrider::kernels
