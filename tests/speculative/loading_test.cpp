// Choosing a drafter, refusing one that does not fit, and its place in the plan and the ledger.
#include <functional>

#include "engine/forecast.h"
#include "speculative/drafters.h"
#include "tests/catch.h"
#include "tests/speculative/toy_drafts.h"

namespace outrider::testing {
namespace {

using config::DraftType;
using Integers = std::vector<int64_t>;

std::string chosen(const ToyModel& target, const ToyFile& draft, const config::DraftSettings& settings = {}) {
  const auto model = load_toy(target, draft, {.draft = settings});
  return model->drafter ? model->drafter->info().name + " " + std::to_string(model->drafter->info().max_drafts)
                        : "none";
}

// No backend is made, so the refusal comes before any work on a device.
void check_refused(const std::string& kind, const std::function<void(ToyModel&)>& spoil, const std::string& cause,
                   const std::string& family = "qwen35") {
  const ToyModel target(family);
  const ToyFile draft = toy_draft(kind, family);
  spoil(*draft);
  CHECK_THROWS_WITH(speculative::read_drafter({}, draft, target, engine::describe_model(target)),
                    ContainsSubstring("the draft toy.gguf ") && ContainsSubstring(cause));
}

void check_key_refused(const std::string& kind, const std::string& key, const engine::Metadata::Value& value,
                       const std::string& cause, const std::string& family = "qwen35") {
  check_refused(
      kind, [&](ToyModel& file) { file.set(key, value); }, cause, family);
}

}  // namespace

TEST_CASE("the files decide the drafter, within what the settings allow") {
  const ToyModel plain("qwen35");
  const ToyFile embedded = toy_with_mtp("qwen35");
  CHECK(chosen(plain, nullptr) == "none");
  CHECK(chosen(*embedded, nullptr) == "draft-mtp 15");
  CHECK(chosen(*embedded, nullptr, {.types = {DraftType::kNone}}) == "none");
  CHECK(chosen(*embedded, nullptr, {.n_max = 0}) == "none");
  CHECK(chosen(*embedded, nullptr, {.types = {DraftType::kNgram}, .n_max = 4}) == "ngram 4");
  CHECK(chosen(plain, nullptr, {.types = {DraftType::kMtp, DraftType::kNgram}}) == "ngram 15");
  CHECK(chosen(plain, toy_draft("mtp"), {.n_max = 2}) == "draft-mtp 2");
  CHECK(chosen(*embedded, toy_draft("dspark")) == "draft-dspark 5");
  CHECK(chosen(ToyModel("llama"), toy_draft("dflash")) == "draft-dflash 4");
  CHECK(load_toy(plain, toy_draft("dspark"))->drafter->info().has_calibrated_confidence);
  CHECK_FALSE(load_toy(plain, toy_draft("dflash"))->drafter->info().has_calibrated_confidence);

  CHECK_THROWS_WITH(chosen(plain, nullptr, {.types = {DraftType::kMtp}}), ContainsSubstring("needs a draft file"));
  CHECK_THROWS_WITH(chosen(plain, toy_draft("dspark"), {.types = {DraftType::kMtp}}),
                    ContainsSubstring("it is draft-dspark, but --spec-type asks for draft-mtp"));
  CHECK_THROWS_WITH(chosen(plain, nullptr, {.model_path = "absent.gguf"}), ContainsSubstring("the draft absent.gguf"));

  embedded->erase_tensor("blk.2.nextn.hnorm.weight");
  CHECK_THROWS_WITH(chosen(*embedded, nullptr), ContainsSubstring("--spec-type none") && ContainsSubstring("hnorm"));
  embedded->erase_tensor("blk.2.nextn.eh_proj.weight");
  CHECK(chosen(*embedded, nullptr) == "none");
}

TEST_CASE("a draft for another target is refused") {
  std::vector<std::string> tokens = *toy_tokenizer_metadata().texts("tokenizer.ggml.tokens");
  tokens[3] = "other";
  check_key_refused("mtp", "tokenizer.ggml.tokens", tokens, "its token 3 is 'other', but the target's is 'd'");
  tokens.pop_back();
  check_key_refused("dspark", "tokenizer.ggml.tokens", tokens, "has 29 tokens, but the target's has 30");
  check_key_refused("dspark", "dflash.embedding_length", int64_t{32}, "its width is 32, but the target's is 16");
  check_key_refused("dspark", "dflash.target_layers", Integers{0, 2}, "layer 2, but the target's layers are 0 to 1");
  check_key_refused("mtp", ".block_count", int64_t{5}, "it follows 4 layers, but the target has 2");
  check_key_refused("mtp", "general.architecture", "qwen35moe", "'qwen35moe', but the target's is qwen35");
  check_key_refused("mtp", ".expert_used_count", int64_t{1}, "it uses 1 of 4 experts", "qwen35moe");
}

TEST_CASE("a draft that is inconsistent is refused") {
  check_key_refused("dspark", "dflash.target_layers", Integers{1, 1}, "lists 1 twice");
  check_key_refused("dspark", "dflash.target_layers", Integers{1}, "fc.weight has shape [32, 16]");
  check_key_refused("dspark", "tokenizer.ggml.mask_token_id", int64_t{30}, "mask_token_id is 30");
  check_key_refused("dflash", "dflash.block_size", int64_t{1}, "block_size is 1");
  check_key_refused("dspark", "dflash.attention.scale", -1.0, "attention.scale is -1");
  check_refused(
      "dspark", [](ToyModel& file) { file.erase_key("dflash.block_size"); }, "block_size is missing");
  check_refused(
      "dspark",
      [](ToyModel& file) {
        file.add("d2t", {2}, {0, 1});
      },
      "markov_w2.weight has shape");
  check_refused(
      "dflash",
      [](ToyModel& file) {
        file.add("d2t", {2}, {0, 1});
      },
      "output.weight is missing");
  check_refused(
      "mtp",
      [](ToyModel& file) {
        file.add("d2t", {2}, {4, 4});
      },
      "d2t lists token 4 twice");
  for (const float id : {-1.0F, 30.0F, 0.5F}) {
    check_refused(
        "mtp",
        [id](ToyModel& file) {
          file.add("d2t", {2}, {4, id});
        },
        "entry 1 of tensor d2t");
  }
}

TEST_CASE("other networks are refused by name") {
  check_key_refused("dspark", "general.architecture", "eagle3", "its architecture is 'eagle3'");
  check_key_refused("dflash", "dflash.conv_kernel_size", int64_t{2}, "DFlash2");
  check_key_refused("dflash", "dflash.lilicorr.rank", int64_t{2}, "LiLiCorr");
  check_key_refused("dspark", "dflash.attention.kv_lora_rank", int64_t{2}, "latent attention");
  check_key_refused("dspark", "dflash.hidden_activation", "gelu", "'gelu'");
  check_refused(
      "dspark", [](ToyModel& file) { file.add("blk.1.post_ffw_norm.weight", {1}); }, "Gemma");
  check_refused(
      "dspark", [](ToyModel& file) { file.add("blk.0.attn_sinks.weight", {4}); }, "attention sinks");
  check_refused(
      "dspark", [](ToyModel& file) { file.add("fc.scale", {1}); }, "'fc.scale'");
  check_refused(
      "mtp", [](ToyModel& file) { file.add("blk.2.ffn_up.scale", {1}); }, "'blk.2.ffn_up.scale'");
}

TEST_CASE("a table that is the target's is not loaded twice") {
  const ToyModel target("qwen35");
  const ToyFile draft = toy_draft("mtp");
  const auto weight_bytes = [&] { return load_toy(target, draft)->plan.drafts.weights.num_bytes; };
  const size_t with_copies = weight_bytes();
  scale_tensor(*draft, "output.weight", 2);
  CHECK(weight_bytes() >= with_copies + sizeof(float) * kToyWidth * kToyVocabSize);
  draft->erase_tensor("output.weight");
  draft->erase_tensor("token_embd.weight");
  CHECK(weight_bytes() == with_copies);
}

TEST_CASE("the plan makes room for drafts, and the ledger shows what it planned") {
  const ToyModel target("qwen35");
  const auto plan_of = [&](const ToyFile& draft, int max_sequences, int max_rows) {
    return load_toy(target, draft, {.context_tokens = 32768, .max_sequences = max_sequences, .batch_tokens = max_rows})
        ->plan;
  };
  const engine::Plan plain = plan_of(nullptr, 4, 0);
  CHECK(plain.limits.max_outputs == 64);
  CHECK(plain.drafts.device_bytes() == 0);
  CHECK_FALSE(plain.limits.draft_attention);
  CHECK(plan_of(toy_draft("mtp"), 8, 0).limits.max_outputs == 128);
  CHECK(plan_of(toy_draft("mtp"), 32, 0).limits.max_outputs == 256);
  CHECK(plan_of(toy_draft("mtp"), 300, 0).limits.max_outputs == 300);
  CHECK(plan_of(toy_draft("mtp"), 2, 3).limits.max_outputs == 3);
  CHECK(plan_of(toy_draft("mtp"), 2, 3).drafts.max_drafts == 2);
  CHECK(plan_of(toy_draft("dspark"), 4, 0).pages.item_bytes() == 3 * plain.pages.item_bytes());

  const auto model = load_toy(target, toy_draft(GENERATE("mtp", "dspark")), {}, /*on_fake_gpu=*/true);
  engine::fill_and_step(*model);
  size_t device_bytes = 0;
  size_t drafts_bytes = 0;
  for (const engine::MemoryUse& use : model->ledger.entries()) {
    if (use.pool != "host") device_bytes += use.num_bytes;
    if (use.purpose == "drafts") drafts_bytes += use.num_bytes;
  }
  CHECK(device_bytes == engine::forecast_of(*model).pools.back().planned_bytes);
  CHECK(drafts_bytes == 2 * kernels::kRegionGranuleBytes);
}

}  // namespace outrider::testing
