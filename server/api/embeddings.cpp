// /v1/embeddings, and llama-server's /embedding.
#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <span>

#include "server/api/pooled_batch.h"
#include "server/api/prompts.h"

namespace outrider::server::api {
namespace {

using config::Pooling;

// Without pooling, all may be one input's, and those are held until they have been sent.
constexpr size_t kMaxEmbeddingValues = size_t{1} << 23U;

struct EmbeddingOptions {
  bool is_native = false;
  bool is_base64 = false;
  int num_dimensions = 0;
  int norm = 0;  // as --embd-normalize
};

void normalize_embedding(std::span<float> values, int norm) {
  constexpr double kInt16Range = 32760;
  double largest = 0;
  for (const float value : values) largest = std::max<double>(largest, std::abs(value));
  if (norm < 0 || largest == 0) return;
  double length = largest / kInt16Range;
  if (norm > 0) {
    double sum = 0;  // of shares of the largest, so that no power overflows
    for (const float value : values) sum += std::pow(std::abs(value) / largest, norm);
    length = largest * std::pow(sum, 1.0 / norm);
  }
  for (float& value : values) value = static_cast<float>(value / length);
}

// With the fewest digits that read back as the same floats. A whole number gets a point, for clients that check types.
void append_numbers(std::string& text, std::span<const float> values) {
  std::array<char, 32> digits{};
  text += '[';
  for (const float& value : values) {
    if (&value != values.data()) text += ',';
    const std::string_view number(digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr);
    text += number;
    if (number.find_first_of(".e") == std::string_view::npos) text += ".0";
  }
  text += ']';
}

void append_base64(std::string& text, std::span<const float> values) {
  std::vector<unsigned char> digits(values.size_bytes() / 3 * 4 + 5);
  const int num_digits = EVP_EncodeBlock(digits.data(), reinterpret_cast<const unsigned char*>(values.data()),
                                         static_cast<int>(values.size_bytes()));
  text.append(1, '"').append(digits.begin(), digits.begin() + num_digits) += '"';
}

class EmbeddingsFormat final : public PooledFormat {
 public:
  EmbeddingsFormat(const Service& service, const EmbeddingOptions& options) : service_(service), options_(options) {}

  void open(size_t num_tokens, std::string& body) override {
    if (options_.is_native) return;
    body += to_text({{"object", "list"},
                     {"model", service_.model_id},
                     {"usage", {{"prompt_tokens", num_tokens}, {"total_tokens", num_tokens}}}});
    body.pop_back();
    body += R"(,"data":)";
  }

  void add(const PooledRow& row, std::string& body) override {
    body += row.is_first && row.input_index == 0 ? '[' : ',';
    if (row.is_first) {
      body +=
          (options_.is_native ? R"({"index":)" : R"({"object":"embedding","index":)") + std::to_string(row.input_index);
      body += options_.is_native ? R"(,"embedding":[)" : R"(,"embedding":)";
    }
    const std::span<float> values = row.values.first(options_.num_dimensions);
    normalize_embedding(values, options_.norm);
    (options_.is_base64 ? append_base64 : append_numbers)(body, values);
    if (row.is_last) body += options_.is_native ? "]}" : options_.is_base64 ? R"(,"encoding_format":"base64"})" : "}";
  }

  void close(size_t /*num_tokens*/, std::string& body) override { body += options_.is_native ? "]" : "]}"; }

 private:
  const Service& service_;
  EmbeddingOptions options_;
};

void check_pooling(const Service& service, bool is_native) {
  if (!pools(service)) throw ApiError(501, "This server does not give embeddings; start it with --embeddings");
  if (service.model.pooling == Pooling::kRank) {
    throw ApiError(400, "This server's model ranks documents and gives no embeddings; send them to /v1/rerank");
  }
  if (service.model.pooling == Pooling::kNone && !is_native) {
    throw ApiError(400,
                   "The pooling is 'none', which gives a vector for each token; use /embedding, or start the server "
                   "with --pooling mean, cls or last");
  }
}

EmbeddingOptions read_embedding_options(const Call& call, bool is_native) {
  const engine::ModelInfo& model = call.service.model;
  const Field format = call.body["encoding_format"];
  const std::string encoding = format.string_or("float");
  if (encoding != "float" && encoding != "base64") format.refuse("must be \"float\" or \"base64\"");
  const int norm = call.body["embd_normalize"].integer_or(call.service.settings.embedding_norm, -1);
  return {.is_native = is_native,
          .is_base64 = encoding == "base64" && !is_native,
          .num_dimensions = call.body["dimensions"].integer_or(model.width, 1, model.width),
          .norm = model.pooling == Pooling::kNone ? -1 : norm};
}

PooledInput read_embedding_input(const Service& service, const Field& field) {
  check_input_bytes(service, field, count_text_bytes(field));
  PooledInput input{read_tokens(service, field, {.add_special = true})};
  check_input_tokens(service, field, input.tokens.size());
  return input;
}

std::vector<PooledInput> read_embedding_inputs(const Service& service, const Field& field) {
  const bool is_one = is_one_prompt(field);
  const size_t num_inputs = is_one ? 1 : count_inputs(field);
  std::vector<PooledInput> inputs;
  size_t num_values = 0;
  for (size_t i = 0; i < num_inputs; ++i) {
    inputs.push_back(read_embedding_input(service, is_one ? field : field.at(i)));
    num_values += count_pooled_values(service, inputs.back().tokens.size());
    if (num_values > kMaxEmbeddingValues) {
      field.refuse("would give more than " + std::to_string(kMaxEmbeddingValues) + " values; send less at once");
    }
  }
  return inputs;
}

http::Reply start_embeddings(const Call& call, bool is_native) {
  check_pooling(call.service, is_native);
  const EmbeddingOptions options = read_embedding_options(call, is_native);
  const Field field = call.body[!call.body["input"] && is_native ? "content" : "input"];
  std::vector<PooledInput> inputs = read_embedding_inputs(call.service, field);
  return start_pooling(call, std::move(inputs), std::make_unique<EmbeddingsFormat>(call.service, options));
}

}  // namespace

http::Reply post_native_embeddings(const Call& call) { return start_embeddings(call, /*is_native=*/true); }

// As in llama-server, "content" asks for the native form on any path.
http::Reply post_embeddings(const Call& call) {
  return start_embeddings(call, /*is_native=*/!call.body["input"] && call.body["content"]);
}

}  // namespace outrider::server::api
