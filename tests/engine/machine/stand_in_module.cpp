// Stands in for a CUDA module: the CPU backend, which calls itself a GPU and has a GPU's limited memory.
#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <fstream>

#include "kernels/backends.h"
#include "kernels/cuda_loader/module.h"
#include "tests/engine/machine/stand_in_settings.h"

namespace outrider::kernels {
namespace {

using namespace test::stand_in;

// A copy of this file under the other module's name stands in for that one.
bool is_cuda12() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&is_cuda12), &self);
  return std::string_view(self.dli_fname).ends_with("cuda12.so");
}

class DeviceTally {
 public:
  [[nodiscard]] size_t used_bytes() const { return used_bytes_; }

  void change(size_t old_bytes, size_t new_bytes) {
    const bool grows = new_bytes > old_bytes;
    if (grows && (++num_allocations_ == failing_allocation_ || used_bytes_ + new_bytes - old_bytes > free_bytes())) {
      throw OutOfMemory("CUDA failed at allocating device memory: out of memory (error 2)");
    }
    used_bytes_ += new_bytes - old_bytes;
    if (use_file_.empty()) return;
    std::ofstream(use_file_ + ".new") << getpid() << ' ' << used_bytes_ + leaked_bytes_ << '\n';
    std::filesystem::rename(use_file_ + ".new", use_file_);
  }

 private:
  const int failing_allocation_ = number("FAILING_ALLOCATION", 0);
  const size_t leaked_bytes_ = static_cast<size_t>(number("LEAKED_MIB", 0)) << 20U;
  const std::string use_file_ = text("USE_FILE");
  int num_allocations_ = 0;
  std::atomic<size_t> used_bytes_ = 0;
};

class TalliedRegion final : public Region {
 public:
  TalliedRegion(std::unique_ptr<Region> inner, DeviceTally& tally) : inner_(std::move(inner)), tally_(tally) {}
  ~TalliedRegion() override { tally_.change(held_bytes_, 0); }

  [[nodiscard]] std::byte* data() const override { return inner_->data(); }

  size_t resize(size_t num_bytes) override {
    tally_.change(held_bytes_, (num_bytes + kRegionGranuleBytes - 1) / kRegionGranuleBytes * kRegionGranuleBytes);
    return held_bytes_ = inner_->resize(num_bytes);
  }

 private:
  std::unique_ptr<Region> inner_;
  DeviceTally& tally_;
  size_t held_bytes_ = 0;
};

class StandInBackend final : public Backend {
 public:
  explicit StandInBackend(int index) : index_(index) {}

  DeviceInfo info() const override {
    return {"cuda", is_cuda12() ? "Stand-in GPU, CUDA 12" : "Stand-in GPU", "cuda:" + std::to_string(index_)};
  }
  std::optional<DeviceMemory> memory() const override {
    return DeviceMemory{total_bytes(), free_bytes() - tally_.used_bytes()};
  }
  std::unique_ptr<Region> reserve(size_t max_bytes) override {
    return std::make_unique<TalliedRegion>(cpu_->reserve(max_bytes), tally_);
  }
  void set_step(const StepLayout& layout) override {
    const auto holds = [&](std::optional<TokenId> token) {
      return token && std::ranges::count(layout.tokens, *token) > 0;
    };
    if (holds(fatal_token_)) throw BackendError("the GPU has fallen off the bus");
    const std::string release_file = text("RELEASE_FILE");
    const bool hangs = hanging_token_ ? holds(hanging_token_) : !release_file.empty();
    while (hangs && !std::filesystem::exists(release_file)) usleep(10'000);
    cpu_->set_step(layout);
  }

  DType activation_type() const override { return cpu_->activation_type(); }
  size_t matrix_bytes(const MatrixSpec& spec) const override { return cpu_->matrix_bytes(spec); }
  size_t kv_page_bytes(const AttentionShape& shape) const override { return cpu_->kv_page_bytes(shape); }
  size_t delta_state_bytes(const DeltaNetShape& shape) const override { return cpu_->delta_state_bytes(shape); }
  WorkspaceBytes workspace_bytes(const StepLimits& limits) const override { return cpu_->workspace_bytes(limits); }
  void upload(void* to, std::span<const std::byte> from) override { cpu_->upload(to, from); }
  void download(std::span<std::byte> to, const void* from) override { cpu_->download(to, from); }
  void copy(void* to, const void* from, size_t num_bytes) override { cpu_->copy(to, from, num_bytes); }
  void prepare(const StepLimits& limits, std::byte* workspace) override { cpu_->prepare(limits, workspace); }
  std::unique_ptr<Matrix> load_matrix(const MatrixSpec& spec, std::span<const HostRows> rows,
                                      std::byte* storage) override {
    return cpu_->load_matrix(spec, rows, storage);
  }
  void replay(int key, const std::function<void()>& ops) override { cpu_->replay(key, ops); }
  void embed(const Matrix& table, const Stream& stream) override { cpu_->embed(table, stream); }
  void normalize(const Stream& stream, int width) override { cpu_->normalize(stream, width); }
  void project(const Matrix& matrix, const float* bias, Activations input, Activations output) override {
    cpu_->project(matrix, bias, input, output);
  }
  void project_into_stream(const Matrix& matrix, const float* bias, Activations input, const Stream& stream) override {
    cpu_->project_into_stream(matrix, bias, input, stream);
  }
  void attention(const AttentionOp& op) override { cpu_->attention(op); }
  void delta_net(const DeltaNetOp& op) override { cpu_->delta_net(op); }
  void experts(const ExpertsOp& op) override { cpu_->experts(op); }
  void project_logits(const Matrix& head, const float* bias, Activations input, float* logits) override {
    cpu_->project_logits(head, bias, input, logits);
  }
  void cap_logits(float* logits, int num_tokens, float cap) override { cpu_->cap_logits(logits, num_tokens, cap); }
  void add_to_stream(const float* rows, const Stream& stream, int width) override {
    cpu_->add_to_stream(rows, stream, width);
  }
  void activate(const ActivateOp& op) override { cpu_->activate(op); }
  void mix_layer_inputs(const LayerInputsOp& op) override { cpu_->mix_layer_inputs(op); }
  void layer_norm(const LayerNormOp& op) override { cpu_->layer_norm(op); }
  void project_adapted(const AdaptedProductOp& op) override { cpu_->project_adapted(op); }
  void pair_with_previous(const PairOp& op) override { cpu_->pair_with_previous(op); }
  void remember(const HiddenRows& hidden) override { cpu_->remember(hidden); }
  void draft(const DraftOp& op) override { cpu_->draft(op); }
  std::array<Draft, kMaxDrafts> read_drafts(int slot) override { return cpu_->read_drafts(slot); }
  void sample(float* logits, std::span<const SampleRequest> requests) override { cpu_->sample(logits, requests); }
  std::vector<SampleResult> collect() override { return cpu_->collect(); }
  bool is_asynchronous() const override { return number("ASYNCHRONOUS", 1) != 0; }

 private:
  static std::optional<TokenId> token_setting(const std::string& name) {
    return text(name).empty() ? std::nullopt : std::optional<TokenId>(number(name, 0));
  }

  const int index_;
  const std::optional<TokenId> fatal_token_ = token_setting("FATAL_TOKEN");
  const std::optional<TokenId> hanging_token_ = token_setting("HANGING_TOKEN");
  DeviceTally tally_;
  const std::unique_ptr<Backend> cpu_ = make_cpu_backend(1);
};

}  // namespace
}  // namespace outrider::kernels

using namespace outrider::kernels;

extern "C" void outrider_make_cuda_backend(int device_index, std::unique_ptr<Backend>& backend) {
  fail_if_asked(is_cuda12() ? "cuda12-kernel" : "kernel");
  if (const int error = number(is_cuda12() ? "CUDA12_KERNEL_ERROR" : "KERNEL_ERROR", 0); error != 0) {
    throw BackendError("CUDA failed at loading a kernel: as the test asked (error " + std::to_string(error) + ")");
  }
  backend = std::make_unique<StandInBackend>(device_index);
}

extern "C" void outrider_make_cuda_sizer(const GpuFacts& gpu, std::unique_ptr<Sizer>& sizer) {
  sizer = std::make_unique<StandInBackend>(gpu.index);
}

extern "C" void outrider_describe_cuda_build(OutriderCudaBuild& build) {
  static const std::string kPtx = text("PTX");
  build = is_cuda12() ? OutriderCudaBuild{12090, "70 75 80 90a", ""}
                      : OutriderCudaBuild{13000, "75 80 90a 110 120", kPtx.c_str()};
}
