// Rotary frequencies and their scaling.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "engine/concat.h"
#include "engine/formats/printable.h"
#include "engine/models/blocks.h"

namespace outrider::engine {
namespace {

// Pairs from `ramp_end` on are slowed by `factor`. Those up to `ramp_begin` keep the share `extrapolation` of their own
// frequency, and those between blend.
struct Scaling {
  double factor = 1;
  double extrapolation = 0;
  double ramp_begin = 0;
  double ramp_end = 0;
  double magnitude = 1;

  [[nodiscard]] double multiplier(int pair) const {
    const double slowed = std::clamp((pair - ramp_begin) / std::max(ramp_end - ramp_begin, 0.001), 0.0, 1.0);
    const double kept = extrapolation * (1 - slowed);
    return kept + (1 - kept) / factor;
  }
};

std::string read_scaling_type(const HeaderReader& header) {
  if (const auto& asked = header.settings().rope.scaling) return *asked;
  std::string type = header.metadata().text(header.full_key("rope.scaling.type")).value_or("linear");
  if (type == "none" || type == "linear" || type == "yarn") return type;
  header.refuse_key("rope.scaling.type", "is " + printable(type) + "; only none, linear and yarn are supported");
}

double read_file_factor(const HeaderReader& header) {
  const std::string key = header.has_key("rope.scaling.factor") ? "rope.scaling.factor" : "rope.scale_linear";
  if (header.metadata().number(header.full_key(key)).value_or(0) == 0) return 1;
  return header.positive_number(key);
}

// Flags are read in FP32, so a factor and the inverse of its inverse differ a little.
bool changes_factor(const HeaderReader& header) {
  const std::optional<double>& asked = header.settings().rope.factor;
  return asked && std::abs(*asked / read_file_factor(header) - 1) > 1e-6;
}

double read_original_tokens(const HeaderReader& header) {
  if (const auto& asked = header.settings().rope.original_context_tokens) return *asked;
  const double trained_tokens = header.positive_number("context_length", header.model().trained_context_tokens);
  return header.positive_number("rope.scaling.original_context_length", trained_tokens);
}

Scaling read_yarn(const HeaderReader& header, int num_dims, double base, Scaling scaling) {
  if (base <= 1) header.refuse_key("rope.freq_base", concat("is ", base, ", but YaRN needs more than 1"));
  const config::RopeSettings& asked = header.settings().rope;
  // The pair that makes this many turns over the original context.
  const auto pair_with = [&](double turns) {
    return num_dims * std::log(read_original_tokens(header) / (2 * std::numbers::pi * turns)) / (2 * std::log(base));
  };
  double begin = pair_with(asked.beta_fast.value_or(header.positive_number("rope.scaling.yarn_beta_fast", 32)));
  double end = pair_with(asked.beta_slow.value_or(header.positive_number("rope.scaling.yarn_beta_slow", 1)));
  // gpt-oss was trained with the ends as they are, though its published files do not say so.
  const bool usually_truncates = header.model().architecture != "gpt-oss";
  if (header.metadata().boolean(header.full_key("rope.scaling.yarn_truncate")).value_or(usually_truncates)) {
    begin = std::floor(begin);
    end = std::ceil(end);
  }
  scaling.ramp_begin = std::max(begin, 0.0);
  scaling.ramp_end = std::min(end, num_dims - 1.0);
  scaling.magnitude = scaling.factor > 1 ? 1 + 0.1 * std::log(scaling.factor) : 1;
  // A file's own magnitude goes with its own factor.
  if (!changes_factor(header)) {
    scaling.magnitude = header.positive_number("rope.scaling.yarn_attn_factor", scaling.magnitude);
  }
  return scaling;
}

Scaling read_scaling(const HeaderReader& header, int num_dims, double base) {
  const config::RopeSettings& asked = header.settings().rope;
  const std::string type = read_scaling_type(header);
  if (type == "none") return {};
  const Scaling linear{.factor = asked.factor.value_or(read_file_factor(header)),
                       .extrapolation = asked.extrapolation_factor.value_or(type == "yarn" ? 1 : 0)};
  return linear.extrapolation == 0 ? linear : read_yarn(header, num_dims, base, linear);
}

}  // namespace

int stretched_context_tokens(const HeaderReader& header) {
  const std::optional<double>& factor = header.settings().rope.factor;
  if (!factor || !changes_factor(header) || read_scaling_type(header) != "yarn") {
    return header.model().trained_context_tokens;
  }
  return static_cast<int>(
      std::clamp<double>(std::round(read_original_tokens(header) * *factor), 2, kMaxTrainedContextTokens));
}

RopeDescription describe_rope(HeaderReader& header, int head_size, RopePairs pairs) {
  const int num_dims = header.integer("rope.dimension_count", {2, head_size, 2}, head_size);
  const int num_pairs = num_dims / 2;
  const double base = header.settings().rope.base.value_or(header.positive_number("rope.freq_base", 10000));
  const Scaling scaling = read_scaling(header, num_dims, base);

  VectorSource source{.num_values = num_pairs, .fill = 1};
  if (header.has_tensor("rope_freqs.weight")) {
    source.pieces.push_back({header.take_tensor("rope_freqs.weight", {num_pairs}).name});
  }
  // The values come in as rope_freqs' divisors.
  source.transform = [=](std::span<float> values) {
    for (int pair = 0; pair < num_pairs; ++pair) {
      if (!(values[pair] > 0)) throw ModelError("tensor rope_freqs.weight holds a value that is not positive");
      const double plain = std::pow(base, -2.0 * pair / num_dims);
      values[pair] = static_cast<float>(plain * scaling.multiplier(pair) / values[pair]);
    }
  };
  const double magnitude = scaling.magnitude * header.positive_number("rope.scaling.attn_factor", 1) *
                           header.settings().rope.attention_factor.value_or(1);
  return {num_pairs, pairs == RopePairs::kAdjacent, header.add_vector(std::move(source)),
          static_cast<float>(magnitude)};
}

}  // namespace outrider::engine
