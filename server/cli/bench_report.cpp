#include "server/cli/bench_report.h"

#include <spdlog/fmt/fmt.h>

#include <nlohmann/json.hpp>
#include <ostream>

#include "server/cli/bench_limits.h"

namespace outrider::cli {
namespace {

using BenchJson = nlohmann::json;

constexpr double kMicroseconds = 1e6;

void print_line(std::ostream& out, const BenchJson& object) {
  out << object.dump(-1, ' ', false, BenchJson::error_handler_t::replace) << std::endl;
}

BenchJson to_json(const ProfileResult& profile) {
  BenchJson object{{"profile", profile.test},
                   {"rows", profile.num_rows},
                   {"cached_tokens", profile.cached_tokens},
                   {"step_us", profile.step_seconds * kMicroseconds},
                   {"kernels", BenchJson::array()}};
  if (profile.limit_seconds > 0) object["limit_us"] = profile.limit_seconds * kMicroseconds;
  for (const kernels::KernelTime& kernel : profile.kernels) {
    object["kernels"].push_back({{"name", kernel.name},
                                 {"launches", kernel.num_launches},
                                 {"total_us", kernel.seconds * kMicroseconds},
                                 {"idle_us", kernel.idle_seconds * kMicroseconds},
                                 {"bytes", kernel.num_bytes},
                                 {"flops", kernel.num_flops}});
  }
  return object;
}

// A kernel can pass its limit, since it fetches weights before its own time begins.
void print_kernels(std::ostream& out, const std::vector<kernels::KernelTime>& kernels,
                   const kernels::DeviceInfo& device) {
  kernels::KernelTime total{"all kernels"};
  const auto print = [&](const kernels::KernelTime& kernel) {
    const double to_mean = kMicroseconds / std::max(kernel.num_launches, 1);
    const double seconds = std::max(kernel.seconds, 1e-9);
    out << fmt::format("  {:>8} {:>10.1f} {:>9.2f} {:>8.2f} {:>6.0f} {:>8.0f} {:>5.0f}%  {}\n", kernel.num_launches,
                       kernel.seconds * kMicroseconds, kernel.seconds * to_mean, kernel.idle_seconds * to_mean,
                       kernel.num_bytes / seconds / 1e9, kernel.num_flops / seconds / 1e12,
                       100 * least_seconds({kernel.num_bytes, kernel.num_flops}, device) / seconds, kernel.name);
  };
  out << "  launches   total us   mean us  idle us   GB/s  TFLOP/s  share  kernel\n";
  for (const kernels::KernelTime& kernel : kernels) {
    print(kernel);
    total.num_launches += kernel.num_launches;
    total.seconds += kernel.seconds;
    total.idle_seconds += kernel.idle_seconds;
    total.num_bytes += kernel.num_bytes;
    total.num_flops += kernel.num_flops;
  }
  print(total);
}

}  // namespace

void BenchReport::begin(const engine::ModelInfo& model, const kernels::DeviceInfo& device) {
  device_ = device;
  if (as_json_) {
    return print_line(out_, {{"model", model.name},
                             {"file_type", model.file_type},
                             {"device", model.device},
                             {"peak_bytes_per_second", device.peak_bytes_per_second},
                             {"peak_flops", device.peak_flops}});
  }
  out_ << fmt::format("{} {} on {}\n", model.name, model.file_type, model.device);
  const bool has_limits = device.peak_bytes_per_second > 0 || device.peak_flops > 0;
  if (has_limits) {
    out_ << fmt::format("limits at {:.0f} GB/s and {:.0f} TFLOP/s\n", device.peak_bytes_per_second / 1e9,
                        device.peak_flops / 1e12);
  }
  out_ << "test         clients  prompt   tokens/s" << (has_limits ? "      limit  share" : "") << std::endl;
}

void BenchReport::begin_variant(const std::string& tuning) {
  if (as_json_) return print_line(out_, {{"variant", tuning}});
  out_ << "\nwith the tuning " << tuning << '\n';
}

void BenchReport::begin_drafting(const engine::DrafterInfo& drafter) {
  if (as_json_) return print_line(out_, {{"drafter", drafter.name}, {"n_max", drafter.max_drafts}});
  out_ << fmt::format("\nwith {}, up to {} tokens a round\n", drafter.name, drafter.max_drafts)
       << "test         clients  prompt   tokens/s  speed-up  accepted  mean length" << std::endl;
}

void BenchReport::add(const RateResult& rate) {
  const double limit = rate.limit_tokens_per_second;
  const DraftResult drafts = rate.drafts.value_or(DraftResult{});
  const double speed_up =
      drafts.plain_tokens_per_second > 0 ? rate.tokens_per_second / drafts.plain_tokens_per_second : 0;
  if (as_json_) {
    BenchJson object{{"test", rate.test},
                     {"clients", rate.num_clients},
                     {"prompt_tokens", rate.prompt_tokens},
                     {"tokens_per_second", rate.tokens_per_second}};
    if (limit > 0) object.update({{"limit_tokens_per_second", limit}, {"share", rate.tokens_per_second / limit}});
    if (speed_up > 0) object["speed_up"] = speed_up;
    if (rate.drafts) object.update({{"acceptance", drafts.acceptance}, {"mean_length", drafts.mean_length}});
    return print_line(out_, object);
  }
  out_ << fmt::format("{:<12} {:>7} {:>7} {:>10.1f}", rate.test, rate.num_clients, rate.prompt_tokens,
                      rate.tokens_per_second);
  if (limit > 0) out_ << fmt::format(" {:>10.1f} {:>5.1f}%", limit, 100 * rate.tokens_per_second / limit);
  if (rate.drafts) out_ << fmt::format(" {:>9.3f}", speed_up);
  if (rate.drafts && rate.test != "prefill")
    out_ << fmt::format(" {:>8.1f}% {:>12.2f}", 100 * drafts.acceptance, drafts.mean_length);
  out_ << std::endl;
}

void BenchReport::add(const ProfileResult& profile) {
  if (as_json_) return print_line(out_, to_json(profile));
  out_ << fmt::format("\n{} step, rows {}, cached tokens {}: {:.1f} us without the profiler", profile.test,
                      profile.num_rows, profile.cached_tokens, profile.step_seconds * kMicroseconds);
  if (profile.limit_seconds > 0) {
    out_ << fmt::format(", limit {:.1f} us, share {:.1f}%", profile.limit_seconds * kMicroseconds,
                        100 * profile.limit_seconds / profile.step_seconds);
  }
  out_ << '\n';
  if (!profile.kernels.empty()) print_kernels(out_, profile.kernels, device_);
  out_.flush();
}

}  // namespace outrider::cli
