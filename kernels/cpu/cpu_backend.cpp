#include "kernels/cpu/cpu_backend.h"

#include <numeric>

#include "kernels/backends.h"
#include "kernels/ring.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace outrider::kernels {
namespace cpu {
namespace {

struct InstructionSet {
  const char* name;
  const char* title;
  const VectorKernels* kernels;
};

std::vector<InstructionSet> usable_instruction_sets() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  unsigned features = 0;
  unsigned unused = 0;
  const bool has_f16c = __get_cpuid(1, &unused, &unused, &features, &unused) != 0 && (features & bit_F16C) != 0;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      sets.push_back({"avx512", "AVX-512", &kAvx512Kernels});
    }
    sets.push_back({"avx2", "AVX2", &kAvx2Kernels});
  }
#elif defined(__aarch64__)
  constexpr unsigned long kNeeded = HWCAP_ASIMDDP | HWCAP_ASIMDHP;  // no core before ARMv8.2 has these
  if ((getauxval(AT_HWCAP) & kNeeded) == kNeeded) sets.push_back({"neon", "NEON", &kNeonKernels});
#endif
  sets.push_back({"portable", "128-bit vectors", &kPortableKernels});
  return sets;
}

struct WorkspaceSizes {
  explicit WorkspaceSizes(const StepLimits& limits) {
    const size_t num_rows = limits.max_rows;
    const auto floats_bytes = [&](size_t width) { return aligned_bytes(num_rows * width * sizeof(float)); };
    int widest_input = limits.max_matrix_inputs;
    if (const auto& delta_net = limits.delta_net) {
      convolved_bytes = floats_bytes(delta_net->conv_channels());
      folded_bytes =
          aligned_bytes(sizeof(float) * limits.max_runs * delta_net->max_drafts * delta_net->conv_channels());
    }
    if (const auto& experts = limits.experts) {
      const int routed_width = experts->num_used * experts->expert_width;
      widest_input = std::max({widest_input, experts->width, routed_width, experts->shared_width});
      router_bytes = floats_bytes(experts->num_experts + 1);
      expert_hidden_bytes = floats_bytes(routed_width);
      shared_hidden_bytes = floats_bytes(experts->shared_width);
    }
    branch_bytes = floats_bytes(limits.norm_branch_width);
    groups_bytes = aligned_bytes(num_rows * (widest_input / kGroupValues) * sizeof(InputGroup));
  }

  [[nodiscard]] size_t total_bytes() const {
    return std::max(convolved_bytes + folded_bytes,
                    groups_bytes + router_bytes + expert_hidden_bytes + shared_hidden_bytes + branch_bytes);
  }

  size_t convolved_bytes = 0;
  size_t folded_bytes = 0;
  size_t groups_bytes = 0;
  size_t router_bytes = 0;
  size_t expert_hidden_bytes = 0;
  size_t shared_hidden_bytes = 0;
  size_t branch_bytes = 0;
};

size_t spilled_bytes(const Sizer& sizer, const StepLimits& limits) {
  return limits.ring_attention ? max_spilled_pages(limits) * sizer.kv_page_bytes(*limits.ring_attention) : 0;
}

}  // namespace

DeviceInfo CpuBackend::info() const {
  const std::string threads = std::to_string(num_threads()) + (num_threads() == 1 ? " thread" : " threads");
  return {.backend = "cpu", .name = title_ + ", " + threads, .pool = "host"};
}

WorkspaceBytes CpuBackend::workspace_bytes(const StepLimits& limits) const {
  return {.device = AdapterWorkspace(limits, nullptr).num_bytes + spilled_bytes(*this, limits) +
                    WorkspaceSizes(limits).total_bytes()};
}

void CpuBackend::prepare(const StepLimits& limits, std::byte* workspace) {
  HostBackend::prepare(limits, workspace);
  workspace += AdapterWorkspace(limits, nullptr).num_bytes;
  workspace_.spilled_pages = std::exchange(workspace, workspace + spilled_bytes(*this, limits));
  const WorkspaceSizes sizes(limits);
  const auto take = [&](size_t num_bytes) {
    return reinterpret_cast<float*>(std::exchange(workspace, workspace + num_bytes));
  };
  workspace_.convolved = take(0);
  workspace_.folded = workspace_.convolved + sizes.convolved_bytes / sizeof(float);
  workspace_.groups = reinterpret_cast<InputGroup*>(take(sizes.groups_bytes));
  workspace_.router_logits = take(sizes.router_bytes);
  workspace_.expert_hidden = take(sizes.expert_hidden_bytes);
  workspace_.shared_hidden = take(sizes.shared_hidden_bytes);
  workspace_.branch = take(sizes.branch_bytes);

  counting_.resize(static_cast<size_t>(limits.max_rows) * (limits.experts ? limits.experts->num_used : 1));
  std::iota(counting_.begin(), counting_.end(), 0);
  ones_.assign(limits.max_rows, 1);
}

void CpuBackend::set_step(const StepLayout& layout) {
  HostBackend::set_step(layout);
  run_starts_.clear();
  row_runs_.clear();
  for (const Run& run : layout.runs) {
    const auto index = static_cast<int>(run_starts_.size());
    run_starts_.push_back(static_cast<int>(row_runs_.size()));
    row_runs_.insert(row_runs_.end(), run.num_rows, index);
  }
}

}  // namespace cpu

std::vector<std::string> cpu_instruction_sets() {
  std::vector<std::string> names;
  for (const cpu::InstructionSet& set : cpu::usable_instruction_sets()) names.emplace_back(set.name);
  return names;
}

std::unique_ptr<Backend> make_cpu_backend(int num_threads, const std::string& instruction_set) {
  for (const cpu::InstructionSet& set : cpu::usable_instruction_sets()) {
    if (instruction_set.empty() || instruction_set == set.name) {
      return std::make_unique<cpu::CpuBackend>(num_threads, set.title, *set.kernels);
    }
  }
  throw BackendError("this processor and build have no kernels for the instruction set '" + instruction_set + "'");
}

}  // namespace outrider::kernels
