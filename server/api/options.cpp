#include "server/api/options.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <nlohmann/json.hpp>

#include "engine/slots.h"
#include "server/api/adapters.h"
#include "server/api/answer_format.h"
#include "server/api/prompts.h"

namespace outrider::server::api {
namespace {

constexpr size_t kMaxStopStrings = 256;
constexpr size_t kMaxStopBytes = 1024;
constexpr float kMaxMagnitude = 1e6F;  // far past any use, and small enough that no logit overflows
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kMaxFloat = std::numeric_limits<float>::max();

// Front ends send every field that llama-server has, so those of features we lack pass at values that turn them off.
struct OffRange {
  std::string_view field;
  float lowest;
  float highest;
};
constexpr auto kMissingFeatures = std::to_array<OffRange>({
    {"mirostat", 0, 0},
    {"typical_p", 1, kInfinity},
    {"typ_p", 1, kInfinity},
    {"tfs_z", 1, kInfinity},
    {"top_n_sigma", -kInfinity, 0},
    {"dry_multiplier", 0, 0},
    {"xtc_probability", -kInfinity, 0},
    {"dynatemp_range", -kInfinity, 0},
    {"adaptive_target", -kInfinity, -std::numeric_limits<float>::min()},
    {"min_keep", 0, 1},
    {"best_of", 1, 1},
});
constexpr auto kMissingInChat =
    std::to_array<OffRange>({{"n_indent", -kInfinity, 0}, {"t_max_predict_ms", -kInfinity, 0}});
constexpr auto kMissingWithoutChat =
    std::to_array<OffRange>({{"reasoning_budget_tokens", -1, -1}, {"thinking_budget_tokens", -1, -1}});

bool is_chat(RouteKind kind) { return kind == RouteKind::kChat || kind == RouteKind::kOneChat; }

void refuse_unless_off(const Field& body, std::span<const OffRange> features) {
  for (const auto& [name, lowest, highest] : features) {
    const Field field = body[name];
    if (!field) continue;
    const float value = field.number(-kMaxFloat, kMaxFloat);
    if (value < lowest || value > highest) field.refuse_unsupported();
  }
}

void refuse_missing_features(const Field& body, RouteKind kind) {
  refuse_unless_off(body, kMissingFeatures);
  refuse_unless_off(body, is_chat(kind) ? kMissingInChat : kMissingWithoutChat);
  if (const Field field = body["suffix"]; !field.string_or("").empty()) field.refuse_unsupported();
  if (const Field field = body["image_data"]; field && field.array_size() > 0) field.refuse_unsupported();
  if (const Field field = body["post_sampling_probs"]; field.boolean_or(false)) field.refuse_unsupported();
  if (const Field field = body["echo"]; field.boolean_or(false) && kind != RouteKind::kText) field.refuse_unsupported();
}

// The chain has one order. A list passes if it keeps that order, and the samplers that it leaves out are turned off.
void apply_sampler_list(const Field& list, engine::SamplingParams& sampling) {
  constexpr std::array<std::string_view, 5> kChain = {"penalties", "top_k", "top_p", "min_p", "temperature"};
  std::array<bool, kChain.size()> is_listed{};
  ptrdiff_t previous = -1;
  for (size_t i = 0; i < list.array_size(); ++i) {
    const ptrdiff_t position = std::ranges::find(kChain, list.at(i).string()) - kChain.begin();
    if (position == std::ssize(kChain)) continue;
    if (position <= previous) list.refuse("must keep the order penalties, top_k, top_p, min_p, temperature");
    is_listed.at(position) = true;
    previous = position;
  }
  const auto [has_penalties, has_top_k, has_top_p, has_min_p, has_temperature] = is_listed;
  if (!has_penalties) sampling.penalty_window_tokens = 0;
  if (!has_top_k) sampling.top_k = 0;
  if (!has_top_p) sampling.top_p = 1;
  if (!has_min_p) sampling.min_p = 0;
  if (!has_temperature) sampling.temperature = 1;
}

std::optional<uint64_t> read_seed(const Field& field) {
  const uint64_t seed = field.json().is_number_unsigned()
                            ? field.json().get<uint64_t>()
                            : static_cast<uint64_t>(field.integer(-Field::kMaxInteger - 1, Field::kMaxInteger));
  if (seed == static_cast<uint64_t>(-1) || seed == kRandomSeed) return std::nullopt;
  return seed;
}

class BiasReader {
 public:
  BiasReader(const Service& service, const Field& field) : service_(service), field_(field) {}

  std::vector<std::pair<TokenId, float>> read() && {
    if (field_.json().is_object()) {
      for (const auto& [key, bias] : field_.json().get_ref<const Json::object_t&>()) add_keyed(key, bias);
    } else {
      for (size_t i = 0; i < field_.array_size(); ++i) add_pair(field_.at(i));
    }
    return std::move(biases_);
  }

 private:
  // A key is a token id if it reads as an integer, and otherwise text.
  void add_keyed(const std::string& key, const Json& bias) {
    int64_t id = -1;
    const bool is_id = !key.empty() && std::from_chars(key.data(), key.data() + key.size(), id).ptr == &key[key.size()];
    if (!is_id) return add_text(key, bias);
    if (id < 0 || id >= service_.tokenizer.vocab_size()) {
      field_.refuse("has a token id outside 0 to " + std::to_string(service_.tokenizer.vocab_size() - 1));
    }
    add(static_cast<TokenId>(id), bias);
  }

  void add_pair(const Field& pair) {
    if (pair.array_size() != 2) pair.refuse("must be a pair of a token id or a text, and a number or false");
    const Field target = pair.at(0);
    if (target.json().is_string()) return add_text(target.string(), pair.json()[1]);
    add(read_token(service_, target), pair.json()[1]);
  }

  void add_text(const std::string& text, const Json& bias) {
    for (const TokenId token : service_.tokenizer.encode(text)) add(token, bias);
  }

  void add(TokenId token, const Json& bias) {
    if (std::ssize(biases_) == service_.tokenizer.vocab_size()) field_.refuse("has more entries than there are tokens");
    if (bias.is_boolean() && !bias.get<bool>()) {
      biases_.emplace_back(token, -kInfinity);
      return;
    }
    if (!bias.is_number()) field_.refuse("has a bias that is neither a number nor false");
    biases_.emplace_back(token,
                         static_cast<float>(std::clamp<double>(bias.get<double>(), -kMaxMagnitude, kMaxMagnitude)));
  }

  const Service& service_;
  const Field& field_;
  std::vector<std::pair<TokenId, float>> biases_;
};

// `sampling` holds the defaults.
void read_sampling(const Service& service, const Field& body, engine::SamplingParams& sampling) {
  sampling.temperature = body["temperature"].number_or(sampling.temperature, -kMaxMagnitude, kMaxMagnitude);
  sampling.top_k = std::max(0, body["top_k"].integer_or(sampling.top_k, -1));
  sampling.top_p = body["top_p"].number_or(sampling.top_p, 0, 1);
  sampling.min_p = body["min_p"].number_or(sampling.min_p, 0, 1);
  sampling.repeat_penalty =
      body.any_of({"repeat_penalty", "repetition_penalty"}).number_or(sampling.repeat_penalty, 1e-6F, kMaxMagnitude);
  sampling.frequency_penalty =
      body["frequency_penalty"].number_or(sampling.frequency_penalty, -kMaxMagnitude, kMaxMagnitude);
  sampling.presence_penalty =
      body["presence_penalty"].number_or(sampling.presence_penalty, -kMaxMagnitude, kMaxMagnitude);
  sampling.penalty_window_tokens = body["repeat_last_n"].integer_or(sampling.penalty_window_tokens, -1);
  if (const Field seed = body["seed"]) sampling.seed = read_seed(seed);
  if (const Field bias = body["logit_bias"]) sampling.logit_bias = BiasReader(service, bias).read();
  if (const Field list = body["samplers"]) apply_sampler_list(list, sampling);
}

// As in llama-server, -1 leaves it to the server, and -2 is the older way to say "until the context is full".
int read_max_new_tokens(const Field& field, int fallback) {
  const int64_t count = field ? field.integer(field.path() == "n_predict" ? -2 : -1, Field::kMaxInteger) : -1;
  if (count == -1) return fallback;
  return static_cast<int>(std::clamp<int64_t>(count, -1, std::numeric_limits<int>::max()));
}

// Each of these is checked only where it can have an effect. Elsewhere clients may send anything for it.
void read_slot_and_shift(const Service& service, const Field& body, engine::Request& options) {
  constexpr int kMaxInt = std::numeric_limits<int>::max();
  if (const Field id = body["id_slot"]) {
    const bool is_plain = id.json().is_number_unsigned() && id.json().get<uint64_t>() <= kMaxInt;
    if (is_plain || !service.settings.slot_folder.empty()) options.slot_id = id.integer_or(engine::kAnySlot, -1);
  }
  if (!options.shifts_context) return;
  options.num_kept_tokens = body["n_keep"].integer_or(options.num_kept_tokens, -1);
  options.num_discarded_tokens = body["n_discard"].integer_or(0, 0);
  if (const Field length = body["n_predict"]; length && length.json() == -2) options.shifts_context = false;
}

void read_plain_shape(const Service& service, const Field& body, CompletionRequest& request) {
  const auto read_limit = [&body](const char* name) {
    return static_cast<int>(std::clamp(body[name].number_or(0, -kMaxFloat, kMaxFloat), 0.0F, 1e9F));
  };
  request.line_limits = {read_limit("n_indent"), std::chrono::milliseconds(read_limit("t_max_predict_ms"))};
  AnswerFormat format = read_answer_format(body, body["response_format"]);
  request.options.constraint = compile_rules(service, {.pattern = std::move(format.pattern)}, format.field);
}

}  // namespace

CompletionRequest default_options(const Service& service) {
  const config::RequestDefaults& defaults = service.settings.defaults;
  CompletionRequest request;
  request.options.max_new_tokens = defaults.max_new_tokens;
  request.options.cache_prompt = defaults.cache_prompt;
  request.options.adapter_scales = service.adapters->own_scales();
  request.options.shifts_context = defaults.shifts_context;
  request.options.num_kept_tokens = defaults.num_kept_tokens;
  engine::SamplingParams& sampling = request.options.sampling;
  sampling.temperature = defaults.temperature.value_or(sampling.temperature);
  sampling.top_k = defaults.top_k.value_or(sampling.top_k);
  sampling.top_p = defaults.top_p.value_or(sampling.top_p);
  sampling.min_p = defaults.min_p.value_or(sampling.min_p);
  sampling.repeat_penalty = defaults.repeat_penalty.value_or(sampling.repeat_penalty);
  sampling.frequency_penalty = defaults.frequency_penalty.value_or(sampling.frequency_penalty);
  sampling.presence_penalty = defaults.presence_penalty.value_or(sampling.presence_penalty);
  sampling.penalty_window_tokens = defaults.penalty_window_tokens.value_or(sampling.penalty_window_tokens);
  sampling.seed = defaults.seed;
  return request;
}

CompletionRequest read_options(const Service& service, const Field& body, RouteKind kind) {
  if (service.model.is_encoder) {
    throw ApiError(400, "This model is an encoder, and writes no text; use /v1/embeddings or /v1/rerank");
  }
  refuse_missing_features(body, kind);
  if (const Field model = body["model"]) std::ignore = model.string();  // any name means the one model
  CompletionRequest request = default_options(service);
  const int max_choices = kind == RouteKind::kOneChat ? 1 : kMaxChoicesPerPrompt;
  request.choices_per_prompt = body.any_of({"n_cmpl", "n"}).integer_or(1, 1, max_choices);
  request.stream = body["stream"].boolean_or(false);
  engine::Request& options = request.options;
  const Field length = body.any_of({"n_predict", "max_completion_tokens", "max_tokens"});
  options.max_new_tokens = read_max_new_tokens(length, options.max_new_tokens);
  read_sampling(service, body, options.sampling);
  // llama-server's own routes read a negative temperature as 0, and OpenAI's refuse it.
  if (const Field field = body["temperature"];
      field && options.sampling.temperature < 0 && kind != RouteKind::kNative) {
    field.refuse("must not be negative");
  }
  options.stop_strings = read_stop_strings(body["stop"]);
  options.ignore_end_tokens = body["ignore_eos"].boolean_or(false);
  options.cache_prompt = body["cache_prompt"].boolean_or(options.cache_prompt);
  options.adapter_scales = service.adapters->scales_for(body);
  read_slot_and_shift(service, body, options);
  const int num_probs = body["n_probs"].integer_or(0, 0, kernels::kMaxTopLogprobs);
  options.num_top_logprobs = num_probs > 0 ? num_probs : -1;
  if (!is_chat(kind)) read_plain_shape(service, body, request);
  return request;
}

std::vector<std::string> read_stop_strings(const Field& field) {
  std::vector<std::string> strings;
  const auto add = [&strings](const Field& item) {
    if (item.string().size() > kMaxStopBytes) item.refuse("is longer than " + std::to_string(kMaxStopBytes) + " bytes");
    if (!item.string().empty()) strings.push_back(item.string());
  };
  if (!field) return strings;
  if (field.json().is_array()) {
    if (field.array_size() > kMaxStopStrings)
      field.refuse("has more than " + std::to_string(kMaxStopStrings) + " strings");
    for (size_t i = 0; i < field.array_size(); ++i) add(field.at(i));
  } else {
    add(field);
  }
  return strings;
}

}  // namespace outrider::server::api
