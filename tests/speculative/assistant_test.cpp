// What must not change the drafts of Gemma 4's assistant, and what must. tests/oracle has the drafts themselves.
#include <deque>
#include <map>

#include "tests/catch.h"
#include "tests/speculative/draft_rig.h"
#include "tests/speculative/toy_drafts.h"

namespace outrider::testing {
namespace {

constexpr TokenId kAnchorToken = 7;
constexpr int kWindow = 50;  // with room for the drafts, it just spills into a second page of the ring
constexpr int kAssistantWidth = 8;

// Layer 0 has a window, and layer 1 is full.
ToyFile toy_gemma(const std::string& architecture, int64_t width, int64_t num_heads) {
  auto file = std::make_shared<ToyModel>("qwen3");
  const auto set = [&](const std::string& key, auto value) { file->set(architecture + "." + key, value); };
  file->set("general.architecture", architecture);
  for (const auto& [key, value] : std::map<std::string, int64_t>{{"block_count", 2},
                                                                 {"context_length", 1024},
                                                                 {"embedding_length", width},
                                                                 {"feed_forward_length", 24},
                                                                 {"attention.head_count", num_heads},
                                                                 {"attention.head_count_kv", 2},
                                                                 {"attention.key_length", 8},
                                                                 {"attention.key_length_swa", 8},
                                                                 {"attention.sliding_window", kWindow}}) {
    set(key, value);
  }
  set("attention.layer_norm_rms_epsilon", 1e-6);
  set("attention.sliding_window_pattern", std::vector<int64_t>{1, 0});
  file->erase_tensor("output.weight");
  file->add("token_embd.weight", {width, kToyVocabSize});
  file->add("output_norm.weight", {width});
  for (const std::string at : {"blk.0.", "blk.1."}) {
    for (const char* norm : {"attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"})
      file->add(at + norm + ".weight", {width});
    file->add(at + "attn_q.weight", {width, 8 * num_heads});
    file->add(at + "attn_output.weight", {8 * num_heads, width});
    file->add(at + "ffn_gate.weight", {width, 24});
    file->add(at + "ffn_up.weight", {width, 24});
    file->add(at + "ffn_down.weight", {24, width});
  }
  return file;
}

ToyFile toy_target() { return toy_gemma("gemma4", kToyWidth, 4); }

ToyFile toy_assistant() {
  ToyFile file = toy_gemma("gemma4-assistant", kAssistantWidth, 2);
  file->set("gemma4-assistant.embedding_length_out", int64_t{kToyWidth});
  for (const std::string at : {"blk.0.", "blk.1."}) {
    for (const char* name : {"attn_k.weight", "attn_v.weight", "attn_k_norm.weight"}) file->erase_tensor(at + name);
  }
  file->add("nextn.pre_projection.weight", {int64_t{2} * kToyWidth, kAssistantWidth});
  file->add("nextn.post_projection.weight", {kAssistantWidth, kToyWidth});
  return file;
}

std::vector<TokenId> letters(int num_tokens) {
  std::vector<TokenId> tokens(num_tokens);
  for (int i = 0; i < num_tokens; ++i) tokens[i] = static_cast<TokenId>(kernels::mix_bits(i + 1) % 26);
  return tokens;
}

Drafts assist(engine::LoadedModel& model, const std::vector<TokenId>& prompt, int num_drafts = 4) {
  DraftSequence sequence(model);
  sequence.feed(prompt);
  return sequence.draft(kAnchorToken, num_drafts, kToyVocabSize);
}

TEST_CASE("an assistant's drafts depend on the whole prompt, but not on its chunks or on earlier sequences") {
  std::vector<TokenId> prompt = letters(GENERATE(1, 64, 200));
  const Drafts expected = assist(*load_toy(*toy_target(), toy_assistant()), prompt);
  const auto model = load_toy(*toy_target(), toy_assistant(), {.micro_batch_tokens = 7}, /*on_fake_gpu=*/true);
  assist(*model, letters(270), 2);
  CHECK(assist(*model, prompt).logits == expected.logits);
  ++prompt.front();
  CHECK(assist(*model, prompt).logits != expected.logits);
}

TEST_CASE("rejected drafts leave no trace in an assistant, as the ring turns") {
  const auto model = load_toy(*toy_target(), toy_assistant());
  std::vector<TokenId> history = letters(108);
  DraftSequence sequence(*model);
  sequence.feed(history);
  for (const int num_accepted : {0, kernels::kMaxDrafts, 1, 0, kernels::kMaxDrafts - 1}) {
    const std::vector<TokenId> rows = letters(1 + kernels::kMaxDrafts);
    sequence.verify(rows, num_accepted);
    history.insert(history.end(), rows.begin(), rows.begin() + 1 + num_accepted);
    CHECK(sequence.draft(kAnchorToken, 4, kToyVocabSize).logits == assist(*model, history).logits);
  }
}

TEST_CASE("each sequence of an assistant's batch gets the drafts that it would get alone") {
  const auto model = load_toy(*toy_target(), toy_assistant(), {.max_sequences = 5}, /*on_fake_gpu=*/true);
  std::deque<DraftSequence> sequences;
  std::vector<engine::DraftRequest> requests;
  for (const auto& [num_tokens, num_drafts] : {std::pair{63, 1}, {3, 4}, {1, 2}, {140, 5}}) {
    sequences.emplace_back(*model).feed(letters(num_tokens));
    requests.push_back(sequences.back().request(kAnchorToken, num_drafts));
  }
  CHECK(model->drafter->propose(requests).at(2) == std::vector{kernels::draft_token(1), kernels::draft_token(2)});
  for (size_t i = 0; i < requests.size(); ++i) {
    const Drafts batched = sequences[i].read(requests[i].num_drafts);
    const Drafts alone = assist(*model, letters(requests[i].position), requests[i].num_drafts);
    CHECK(batched.tokens == alone.tokens);
    CHECK(batched.confidences == alone.confidences);
  }
}

TEST_CASE("an assistant is left out where a cache that it reads is not on its device") {
  const auto with_gpu_layers = [](int count) {
    return load_toy(*toy_target(), toy_assistant(), {.num_gpu_layers = count}, /*on_fake_gpu=*/true);
  };
  CHECK(with_gpu_layers(1)->drafter == nullptr);
  CHECK(with_gpu_layers(2)->drafter != nullptr);
}

TEST_CASE("an assistant that does not fit its target is refused with the cause") {
  const ToyFile assistant = toy_assistant();
  assistant->add("masked_embd_centroids.weight", {kAssistantWidth, 2});
  CHECK_NOTHROW(load_toy(*toy_target(), assistant));
  CHECK_THROWS_WITH(load_toy(ToyModel("qwen3"), assistant), ContainsSubstring("the target is qwen3"));

  const auto [key, value, cause] = GENERATE(table<std::string, int64_t, std::string>({
      {"embedding_length_out", 24, "the target's is 16"},
      {"embedding_length", 24, "more than the target's 16"},
      {"attention.head_count_kv", 1, "the cache that it reads has 2"},
      {"attention.sliding_window", 40, "sliding_window"},
      {"block_count", 1, "blk.1."},
  }));
  assistant->set("gemma4-assistant." + key, value);
  CHECK_THROWS_WITH(load_toy(*toy_target(), assistant), ContainsSubstring(cause));
}

}  // namespace
}  // namespace outrider::testing
