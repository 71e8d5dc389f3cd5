#include <string>

#include "speculative/ngram_drafter.h"
#include "tests/catch.h"

namespace outrider::testing {
namespace {

std::string draft_of(const std::string& text, int max_drafts = kernels::kMaxDrafts) {
  const std::vector<TokenId> tokens(text.begin(), text.end());
  const std::vector<TokenId> drafts = speculative::NgramIndex(4096).draft(tokens, max_drafts);
  return {drafts.begin(), drafts.end()};
}

}  // namespace

TEST_CASE("prompt lookup continues an earlier passage, for as long as the match is") {
  CHECK(draft_of("").empty());
  CHECK(draft_of("abc").empty());
  CHECK(draft_of("abcdefghij-bc").empty());
  CHECK(draft_of("abcdefghij-abc") == "def");
  CHECK(draft_of("abcdefghij-abcde") == "fghij");
  CHECK(draft_of("abcdefghij-abcde", 2) == "fg");
  CHECK(draft_of("xyxyxyxy") == "xyxyxy");
}

TEST_CASE("prompt lookup prefers a long match, and then a recent one") {
  CHECK(draft_of("abc111.abc222,abc") == "222");
  CHECK(draft_of("stuvwabc111.abc222,stuvwabc", 3) == "111");
}

TEST_CASE("an index that grows with its sequence drafts as a fresh one does") {
  speculative::NgramIndex index(512);
  std::vector<TokenId> tokens;
  size_t num_drafts = 0;
  for (int i = 1; i < 300; ++i) {
    tokens.push_back(static_cast<TokenId>(kernels::mix_bits(i) % 4));
    if (i % 3 == 0) continue;
    const std::vector<TokenId> drafts = index.draft(tokens, 4);
    REQUIRE(drafts == speculative::NgramIndex(512).draft(tokens, 4));
    num_drafts += drafts.size();
  }
  CHECK(num_drafts > 300);
}

TEST_CASE("a slot's next sequence starts a new index") {
  engine::Ledger ledger;
  speculative::NgramDrafter drafter({}, {.max_runs = 2, .max_context_tokens = 512}, ledger);
  const auto propose = [&](uint64_t id, const std::vector<TokenId>& tokens) {
    const engine::DraftRequest request{.sequence_id = id, .slot = 1, .num_drafts = 1, .tokens = tokens};
    return drafter.propose({&request, 1}).at(0);
  };
  CHECK(propose(0, {1, 2, 3, 4, 1, 2, 3}) == std::vector<TokenId>{4});
  CHECK(propose(1, {5, 6, 7, 8, 9, 5, 6, 7}) == std::vector<TokenId>{8});
  CHECK(ledger.entries().at(0).num_bytes == size_t{2} * 4096 * sizeof(int32_t));
}

}  // namespace outrider::testing
