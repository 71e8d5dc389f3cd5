// What must not change a drafter's results, and what must. tests/oracle compares the results themselves with PyTorch's.
#include <algorithm>
#include <cmath>
#include <deque>

#include "tests/catch.h"
#include "tests/speculative/draft_rig.h"
#include "tests/speculative/toy_drafts.h"

namespace outrider::testing {
namespace {

using Tokens = std::vector<TokenId>;

constexpr TokenId kAnchor = 7;
constexpr float kRounding = 1e-4F;
constexpr float kClearChange = 1e-2F;

Tokens prompt_of(int num_tokens) {
  Tokens tokens;
  for (int i = 0; i < num_tokens; ++i) tokens.push_back(static_cast<TokenId>(kernels::mix_bits(i + 1) % 26));
  return tokens;
}

Drafts drafts_after(engine::LoadedModel& model, const Tokens& prompt, int num_drafts = 4,
                    int num_logits = kToyVocabSize) {
  DraftSequence sequence(model);
  sequence.feed(prompt);
  return sequence.draft(kAnchor, num_drafts, num_logits);
}

Drafts drafts_of(const ToyFile& draft, const Tokens& prompt = prompt_of(9), int num_drafts = 4) {
  return drafts_after(*load_toy(ToyModel("qwen35"), draft), prompt, num_drafts);
}

// The largest difference in the logits of the drafts that both have.
float distance(const Drafts& first, const Drafts& second) {
  float largest = 0;
  for (size_t i = 0; i < std::min(first.logits.size(), second.logits.size()); ++i) {
    for (size_t token = 0; token < first.logits[i].size(); ++token) {
      const float difference = std::abs(first.logits[i][token] - second.logits[i][token]);
      if (std::isnan(difference)) return difference;
      largest = std::max(largest, difference);
    }
  }
  return largest;
}

}  // namespace

TEST_CASE("drafts depend on the whole prompt, but not on its chunks, on earlier sequences or on replays") {
  const std::string kind = GENERATE("mtp", "dspark", "dflash");
  const std::string family = GENERATE("qwen35", "qwen35moe");
  const ToyModel target(family);
  Tokens prompt = prompt_of(62);  // the drafts cross into a second page
  const Drafts expected = drafts_after(*load_toy(target, toy_draft(kind, family)), prompt);

  const auto model = load_toy(target, toy_draft(kind, family), {.micro_batch_tokens = 7}, /*on_fake_gpu=*/true);
  drafts_after(*model, prompt_of(70), 2);
  CHECK(distance(drafts_after(*model, prompt), expected) < kRounding);
  ++prompt[30];
  CHECK(distance(drafts_after(*model, prompt), expected) > kClearChange);
}

TEST_CASE("a drafter sees the same target when that is split between GPU and CPU") {
  const ToyModel target("qwen35moe");
  const ToyFile draft = toy_draft(GENERATE("mtp", "dspark"), "qwen35moe");
  const Drafts expected = drafts_after(*load_toy(target, draft), prompt_of(9));
  const config::EngineSettings split{.num_gpu_layers = GENERATE(1, 2), .num_cpu_expert_layers = GENERATE(0, 1, 2)};
  CHECK(distance(drafts_after(*load_toy(target, draft, split, /*on_fake_gpu=*/true), prompt_of(9)), expected) == 0);
}

TEST_CASE("rejected drafts leave no trace in the drafter") {
  const auto model = load_toy(ToyModel("qwen35"), toy_draft(GENERATE("mtp", "dspark", "dflash")));
  const int max_drafts = model->drafter->info().max_drafts;
  Tokens history = prompt_of(5);
  DraftSequence sequence(*model);
  sequence.feed(history);
  for (const int num_accepted : {0, max_drafts, 1, 0, max_drafts - 1}) {
    Tokens rows = sequence.draft(kAnchor, max_drafts, kToyVocabSize).tokens;
    rows.insert(rows.begin(), kAnchor);
    sequence.verify(rows, num_accepted);
    history.insert(history.end(), rows.begin(), rows.begin() + 1 + num_accepted);
    CHECK(distance(sequence.draft(kAnchor, 4, kToyVocabSize), drafts_after(*model, history)) < kRounding);
  }
}

TEST_CASE("each sequence of a batch gets the drafts that it would get alone") {
  const ToyFile draft = toy_draft(GENERATE("mtp", "dspark", "dflash"));
  draft->set("dflash.attention.causal", true);  // or a block's length would count
  // Ten rows force several passes, and the prompt of 62 has no page for the longest block.
  const auto model = load_toy(ToyModel("qwen35"), draft, {.max_sequences = 5, .micro_batch_tokens = GENERATE(0, 10)},
                              /*on_fake_gpu=*/true);
  std::deque<DraftSequence> sequences;
  std::vector<engine::DraftRequest> requests;
  for (const auto& [num_tokens, num_drafts] : {std::pair{62, 1}, {3, 4}, {0, 2}, {11, 4}}) {
    sequences.emplace_back(*model).feed(prompt_of(num_tokens));
    requests.push_back(sequences.back().request(kAnchor, num_drafts));
  }
  const std::vector<Tokens> rows = model->drafter->propose(requests);
  CHECK(rows.at(2) == Tokens{kernels::draft_token(1), kernels::draft_token(2)});
  for (size_t i = 0; i < requests.size(); ++i) {
    const Drafts batched = sequences[i].read(requests[i].num_drafts);
    const Drafts alone = drafts_after(*model, prompt_of(requests[i].position), requests[i].num_drafts);
    CHECK(batched.tokens == alone.tokens);
    CHECK(batched.confidences == alone.confidences);
  }
}

TEST_CASE("only the sequences that ask for sampled drafts get them") {
  const auto model = load_toy(ToyModel("qwen35"), toy_draft(GENERATE("mtp", "dspark")));
  const Tokens greedy = drafts_after(*model, {}).tokens;
  std::deque<DraftSequence> sequences;
  std::vector<engine::DraftRequest> requests(3);
  for (engine::DraftRequest& request : requests) request = sequences.emplace_back(*model).request(kAnchor, 4);
  requests[1].sampling = {.temperature = 100, .seed = 1};
  static_cast<void>(model->drafter->propose(requests));
  CHECK(sequences[0].read(4).tokens == greedy);
  CHECK(sequences[1].read(4).tokens != greedy);
  CHECK(sequences[2].read(4).tokens == greedy);
}

TEST_CASE("an MTP head drafts the same however it is stored") {
  const Drafts expected = drafts_after(*load_toy(*toy_with_mtp("qwen35"), nullptr), prompt_of(9));
  const ToyFile draft = toy_draft("mtp");
  CHECK(drafts_of(draft).logits == expected.logits);

  for (const char* name : {"token_embd.weight", "output.weight", "output_norm.weight"}) draft->erase_tensor(name);
  std::vector<float> fused;
  for (const std::string part : {"q", "k", "v"}) {
    const std::vector<float> values = draft->erase_tensor("blk.2.attn_" + part + ".weight");
    fused.insert(fused.end(), values.begin(), values.end());
  }
  draft->add("blk.2.attn_qkv.weight", {kToyWidth, 96}, fused);
  CHECK(drafts_of(draft).logits == expected.logits);

  // A tensor of the head's own has other random values.
  const std::string own = GENERATE("embed_tokens", "shared_head_head", "shared_head_norm");
  draft->add("blk.2.nextn." + own + ".weight", {kToyWidth, own.ends_with("norm") ? 1 : kToyVocabSize});
  CHECK(distance(drafts_of(draft), expected) > kClearChange);
}

TEST_CASE("a reduced vocabulary gives the target's ids") {
  const std::string kind = GENERATE("mtp", "dspark");
  const ToyFile draft = toy_draft(kind);
  const std::vector<float> ids{29, 11, 20, 14, 25};
  draft->add("d2t", {5}, ids);
  draft->add("output.weight", {kToyWidth, 5});
  if (kind == "dspark") draft->add("markov_w2.weight", {kToyRank, 5});
  const Drafts drafts = drafts_after(*load_toy(ToyModel("qwen35"), draft), prompt_of(9), 4, 5);
  for (size_t i = 0; i < 4; ++i) {
    CHECK(drafts.tokens[i] == ids[std::ranges::max_element(drafts.logits[i]) - drafts.logits[i].begin()]);
  }
}

TEST_CASE("a block's scales act as if the weights held them") {
  const ToyFile keyed = toy_draft("dspark");
  const ToyFile scaled = toy_draft("dspark");
  const auto scale_layers = [&](const std::string& name) {
    for (const std::string at : {"blk.0.", "blk.1."}) scale_tensor(*scaled, at + name, 3);
  };
  SECTION("embeddings") {
    keyed->set("dflash.embedding_scale", 3.0);
    scaled->add("token_embd.weight", {kToyWidth, kToyVocabSize});
    scale_tensor(*scaled, "token_embd.weight", 3);
  }
  SECTION("scores") {
    keyed->set("dflash.attention.scale", 3 / std::sqrt(8.0));
    scale_layers("attn_q_norm.weight");
  }
  SECTION("values") {
    keyed->set("dflash.attention.value_scale", 3.0);
    scale_layers("attn_output.weight");
  }
  CHECK(distance(drafts_of(keyed), drafts_of(scaled)) < 5e-3F);  // the cache rounds values to FP16
  CHECK(distance(drafts_of(keyed), drafts_of(toy_draft("dspark"))) > 0.1F);
}

TEST_CASE("a block's rows see the later ones, unless it is causal") {
  const ToyFile draft = toy_draft("dspark");
  CHECK(distance(drafts_of(draft, prompt_of(9), 1), drafts_of(draft)) > kClearChange);
  draft->set("dflash.attention.causal", true);
  CHECK(distance(drafts_of(draft, prompt_of(9), 1), drafts_of(draft)) < kRounding);
}

TEST_CASE("a block that does not sample from its anchor reads each draft a row later") {
  const ToyFile dspark = toy_draft("dspark");
  scale_tensor(*dspark, "markov_w2.weight", 0);
  Drafts expected = drafts_of(dspark, prompt_of(9), 5);
  expected.logits.erase(expected.logits.begin());
  CHECK(distance(drafts_of(toy_draft("dflash")), expected) < kRounding);
  dspark->set("dflash.sample_from_anchor", false);
  CHECK(distance(drafts_of(dspark), expected) < kRounding);
}

TEST_CASE("a window hides old context from the layers that have it") {
  // With the embedding as the only tap, a context row depends on its own token alone.
  const ToyFile draft = toy_draft("dspark");
  draft->set("dflash.target_layers", std::vector<int64_t>{0});
  draft->add("fc.weight", {kToyWidth, kToyWidth});
  draft->set("dflash.attention.sliding_window", int64_t{4});
  const auto effect_of = [&](int position) {
    Tokens prompt = prompt_of(9);
    ++prompt[position];
    return distance(drafts_of(draft, prompt), drafts_of(draft));
  };
  CHECK(effect_of(5) == 0);
  CHECK(effect_of(6) > kClearChange);
  draft->set("dflash.attention.sliding_window_pattern", std::vector<int64_t>{1, 0});
  CHECK(effect_of(5) > kClearChange);
}

}  // namespace outrider::testing
