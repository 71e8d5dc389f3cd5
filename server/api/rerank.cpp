// /v1/rerank, in Jina's form and in that of Text Embeddings Inference.
#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "server/api/pooled_batch.h"

namespace outrider::server::api {
namespace {

constexpr std::string_view kQueryMark = "{query}";
constexpr std::string_view kDocumentMark = "{document}";
// Of all pairs together. Each repeats the query, so the limit on a body does not bound them.
constexpr size_t kMaxPairsBytes = size_t{64} << 20U;

// What the client wrote stays text, whatever marks or control tokens it spells.
std::vector<TokenId> encode_pair(const engine::Tokenizer& tokenizer, std::string_view form, std::string_view query,
                                 std::string_view document) {
  std::string text;
  std::vector<engine::ByteRange> literal_ranges;
  while (!form.empty()) {
    const size_t mark = std::min({form.find(kQueryMark), form.find(kDocumentMark), form.size()});
    text += form.substr(0, mark);
    form.remove_prefix(mark);
    if (form.empty()) break;
    const bool is_query = form.starts_with(kQueryMark);
    const size_t begin = text.size();
    text += is_query ? query : document;
    literal_ranges.push_back({begin, text.size()});
    form.remove_prefix((is_query ? kQueryMark : kDocumentMark).size());
  }
  return tokenizer.encode(text, {.literal_ranges = literal_ranges});
}

const std::string& read_document(const Field& entry) { return (entry.is_object() ? entry["text"] : entry).string(); }

std::vector<PooledInput> read_pairs(const Service& service, const Field& query_field, const Field& documents) {
  const std::string_view form = service.model.rerank_template;
  const std::string& query = query_field.string();
  check_input_bytes(service, query_field, query.size());
  const size_t num_query_tokens =
      encode_pair(service.tokenizer, form.substr(0, form.find(kDocumentMark)), query, {}).size();
  if (num_query_tokens > 0) check_input_tokens(service, query_field, num_query_tokens);

  std::vector<PooledInput> pairs(count_inputs(documents));
  size_t num_bytes = 0;
  for (const Field entry : documents) num_bytes += query.size() + read_document(entry).size();
  if (num_bytes > kMaxPairsBytes) documents.refuse("are more than 64 MiB with the query before each; send fewer");
  for (size_t i = 0; i < pairs.size(); ++i) {
    const Field entry = documents.at(i);
    const std::string& document = read_document(entry);
    check_input_bytes(service, entry, document.size());
    pairs[i] = {encode_pair(service.tokenizer, form, query, document), static_cast<int>(num_query_tokens)};
    check_input_tokens(service, entry, pairs[i].tokens.size());
  }
  return pairs;
}

class RerankFormat final : public PooledFormat {
 public:
  RerankFormat(const Call& call, const Field& documents, bool is_tei)
      : service_(call.service),
        is_tei_(is_tei),
        scores_(count_inputs(documents)),
        max_results_(call.body["top_n"].integer_or(static_cast<int>(scores_.size()), 0)) {
    if (!call.body[is_tei ? "return_text" : "return_documents"].boolean_or(false)) return;
    for (const Field entry : documents) texts_.push_back(read_document(entry));
  }

  void add(const PooledRow& row, std::string& /*body*/) override {
    if (row.is_first) scores_[row.input_index] = row.values.front();
  }

  void close(size_t num_tokens, std::string& body) override {
    std::vector<size_t> order(scores_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, [this](size_t a, size_t b) { return scores_[a] > scores_[b]; });
    order.resize(std::min(order.size(), max_results_));
    Json results = Json::array();
    for (const size_t index : order) {
      Json result = {{"index", index}, {is_tei_ ? "score" : "relevance_score", scores_[index]}};
      if (!texts_.empty()) (is_tei_ ? result : result["document"])["text"] = std::move(texts_[index]);
      results.push_back(std::move(result));
    }
    body += is_tei_ ? to_text(results)
                    : to_text({{"model", service_.model_id},
                               {"object", "list"},
                               {"usage", {{"prompt_tokens", num_tokens}, {"total_tokens", num_tokens}}},
                               {"results", std::move(results)}});
  }

 private:
  const Service& service_;
  bool is_tei_;
  std::vector<float> scores_;
  size_t max_results_;
  std::vector<std::string> texts_;  // empty unless they go back
};

}  // namespace

http::Reply post_rerank(const Call& call) {
  if (!pools(call.service) || call.service.model.pooling != config::Pooling::kRank) {
    throw ApiError(501, "This server does not rank documents; start it with a reranker and --reranking");
  }
  const bool is_tei = static_cast<bool>(call.body["texts"]);
  const Field documents = call.body[is_tei ? "texts" : "documents"];
  auto format = std::make_unique<RerankFormat>(call, documents, is_tei);
  return start_pooling(call, read_pairs(call.service, call.body["query"], documents), std::move(format));
}

}  // namespace outrider::server::api
