// The texts of one request for embeddings or ranks, on their way through the engine.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "server/api/routes.h"

namespace outrider::server::api {

inline constexpr size_t kMaxPooledInputs = 8192;

struct PooledInput {
  std::vector<TokenId> tokens;
  int second_segment_position = 0;  // as in engine::Request
};

// Up to the model's width of an engine::Output::embedding. The values are finite.
struct PooledRow {
  size_t input_index = 0;
  std::span<float> values;
  bool is_first = false;  // of its input
  bool is_last = false;
};

// How a route words its reply. An object serves one request, and each method appends to its body.
class PooledFormat {
 public:
  virtual ~PooledFormat() = default;

  virtual void open(size_t /*num_tokens*/, std::string& /*body*/) {}
  // In the order of the inputs.
  virtual void add(const PooledRow& row, std::string& body) = 0;
  virtual void close(size_t num_tokens, std::string& body) = 0;
};

// How many values an input gives at most.
[[nodiscard]] size_t count_pooled_values(const Service& service, size_t num_tokens);
// Whether the server gives embeddings or ranks at all. An encoder can do nothing else, so it needs no flag.
[[nodiscard]] bool pools(const Service& service);

// These refuse an input that is past the model's limit, naming its field. The first spares tokenizing a huge text.
void check_input_bytes(const Service& service, const Field& field, size_t num_bytes);
void check_input_tokens(const Service& service, const Field& field, size_t num_tokens);
// The size of a list of inputs, which is refused if it is empty or too long.
[[nodiscard]] size_t count_inputs(const Field& list);

// Pools each input as the model's settings say.
[[nodiscard]] http::Reply start_pooling(const Call& call, std::vector<PooledInput> inputs,
                                        std::unique_ptr<PooledFormat> format);

}  // namespace outrider::server::api
