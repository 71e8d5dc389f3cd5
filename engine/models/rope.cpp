// Rotary frequencies and their scaling.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "engine/concat.h"
#include "engine/formats/printable.h"
#include "engine/models/blocks.h"

namespace outrider::engine {
namespace {

// Pairs up to `ramp_begin` keep their frequency, those from `ramp_end` are slowed by `factor`, and those between blend.
struct Scaling {
  double factor = 1;
  double ramp_begin = -2;
  double ramp_end = -1;
  double magnitude = 1;

  [[nodiscard]] double multiplier(int pair) const {
    const double slowed = std::clamp((pair - ramp_begin) / std::max(ramp_end - ramp_begin, 0.001), 0.0, 1.0);
    return 1 - slowed + slowed / factor;
  }
};

double read_factor(const HeaderReader& header) {
  const std::string key = header.has_key("rope.scaling.factor") ? "rope.scaling.factor" : "rope.scale_linear";
  if (header.metadata().number(header.full_key(key)).value_or(0) == 0) return 1;
  return header.positive_number(key);
}

Scaling read_yarn(const HeaderReader& header, int num_dims, double base) {
  if (base <= 1) header.refuse_key("rope.freq_base", concat("is ", base, ", but YaRN needs more than 1"));
  const double original_tokens =
      header.positive_number("rope.scaling.original_context_length", header.model().trained_context_tokens);
  // The pair that makes this many turns over the original context.
  const auto pair_with = [&](double turns) {
    return num_dims * std::log(original_tokens / (2 * std::numbers::pi * turns)) / (2 * std::log(base));
  };
  double begin = pair_with(header.positive_number("rope.scaling.yarn_beta_fast", 32));
  double end = pair_with(header.positive_number("rope.scaling.yarn_beta_slow", 1));
  // gpt-oss was trained with the ends as they are, though its published files do not say so.
  const bool usually_truncates = header.model().architecture != "gpt-oss";
  if (header.metadata().boolean(header.full_key("rope.scaling.yarn_truncate")).value_or(usually_truncates)) {
    begin = std::floor(begin);
    end = std::ceil(end);
  }
  const double factor = read_factor(header);
  const double usual_magnitude = factor > 1 ? 1 + 0.1 * std::log(factor) : 1;
  return {factor, std::max(begin, 0.0), std::min(end, num_dims - 1.0),
          header.positive_number("rope.scaling.yarn_attn_factor", usual_magnitude)};
}

Scaling read_scaling(const HeaderReader& header, int num_dims, double base) {
  const std::string type = header.metadata().text(header.full_key("rope.scaling.type")).value_or("linear");
  if (type == "none") return {};
  if (type == "linear") return {.factor = read_factor(header)};
  if (type == "yarn") return read_yarn(header, num_dims, base);
  header.refuse_key("rope.scaling.type", "is " + printable(type) + "; only none, linear and yarn are supported");
}

}  // namespace

RopeDescription describe_rope(HeaderReader& header, int head_size, RopePairs pairs) {
  const int num_dims = header.integer("rope.dimension_count", {2, head_size, 2}, head_size);
  const int num_pairs = num_dims / 2;
  const double base = header.positive_number("rope.freq_base", 10000);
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
  const double magnitude = scaling.magnitude * header.positive_number("rope.scaling.attn_factor", 1);
  return {num_pairs, pairs == RopePairs::kAdjacent, header.add_vector(std::move(source)),
          static_cast<float>(magnitude)};
}

}  // namespace outrider::engine
