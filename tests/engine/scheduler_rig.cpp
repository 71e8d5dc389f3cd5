#include "tests/engine/scheduler_rig.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <stdexcept>
#include <utility>

#include "kernels/reference/reference_backend.h"
#include "tests/engine/toy_model.h"

namespace outrider::testing {
namespace {

using namespace engine;
using kernels::kPageTokens;

PoolLayout slot_layout(const RigSettings& settings, int num_items) {
  return {num_items, settings.is_recurrent ? 1 : 0, settings.item_bytes};
}

std::vector<TokenId> end_tokens(const Request& request) {
  return request.end_tokens.empty() ? std::vector{kToyEndToken} : request.end_tokens;
}

int max_outputs(const RigSettings& settings) { return std::max(settings.budget.max_outputs, settings.max_sequences); }

FakeGpu& prepared(FakeGpu& backend, const RigSettings& settings) {
  backend.prepare({.max_rows = settings.budget.max_rows,
                   .max_runs = settings.max_sequences,
                   .max_outputs = max_outputs(settings),
                   .vocab_size = kToyVocabSize},
                  nullptr);
  return backend;
}

uint64_t hash_of(const std::vector<TokenId>& tokens) {
  return std::accumulate(tokens.begin(), tokens.end(), uint64_t{0}, extend_hash);
}

kernels::SampleRequest sample_request(const Request& request, const std::vector<TokenId>& tokens,
                                      const std::vector<TokenId>& generated) {
  const SamplingParams& params = request.sampling;
  kernels::SampleRequest result{{params.temperature, params.top_k, params.top_p, params.min_p, params.repeat_penalty,
                                 params.frequency_penalty, params.presence_penalty, params.seed.value(),
                                 static_cast<uint32_t>(generated.size())}};
  for (TokenId token = 0; token < kToyVocabSize; ++token) result.adjustments.push_back({token});
  for (const auto& [token, bias] : params.logit_bias) result.adjustments[token].bias += bias;
  for (const TokenId token : end_tokens(request)) {
    if (request.ignore_end_tokens) result.adjustments[token].bias = -INFINITY;
  }
  const size_t window = std::min(static_cast<size_t>(params.penalty_window_tokens), tokens.size());
  for (const TokenId token : std::span(tokens).last(window)) ++result.adjustments[token].count;
  if (request.constraint) {
    const std::unique_ptr<TokenConstraint> constraint = request.constraint->start();
    for (const TokenId token : generated) {
      expect(constraint->accept(token), "the constraint accepts what it allowed");
    }
    result.allowed.resize(kernels::mask_words(kToyVocabSize));
    if (!constraint->fill_mask(result.allowed)) result.allowed.clear();
  }
  return result;
}

}  // namespace

void expect(bool holds, const char* rule) {
  if (!holds) throw std::logic_error(rule);
}

bool Client::read() {
  if (!generation) return false;
  const Output output = generation->take();
  if (output.prompt_tokens.empty() && output.tokens.empty() && !output.finish) return false;
  expect(!finish, "nothing comes after the finish");
  expect(output.tokens.size() <= kMaxUntakenTokens + size_t{kernels::kMaxQueuedSteps} * kernels::kInvariantRows,
         "the output queue is bounded");
  expect(--num_wakes == 0, "the reader is woken once for each output");
  expect(output.prompt_tokens.empty() || tokens.empty(), "scores come before tokens");
  scores.insert(scores.end(), output.prompt_tokens.begin(), output.prompt_tokens.end());
  for (const TokenEvent& event : output.tokens) {
    tokens.push_back(event.token);
    text += event.text;
  }
  finish = output.finish;
  if (finish) text += finish->text;
  return true;
}

SchedulerRig::SchedulerRig(const RigSettings& rig_settings)
    : settings(rig_settings),
      tokenizer(toy_tokenizer_metadata()),
      backend(settings.is_asynchronous),
      caches({pages_for(settings.context_tokens), 1, settings.item_bytes},
             slot_layout(settings, settings.max_sequences), slot_layout(settings, settings.num_snapshots),
             prepared(backend, settings), ledger),
      stepper(backend, [this](const kernels::StepLayout&) { return forward(); }),
      drafter(settings.drafts.max_drafts > 0 ? std::make_unique<FakeDrafter>(settings.drafts, backend, caches)
                                             : nullptr),
      loop(stepper, caches, settings.budget, {tokenizer, {}, settings.context_tokens, settings.max_queued},
           drafter.get(), {settings.drafts.flags, std::make_unique<FakePolicy>(settings.drafts)}),
      logits_(static_cast<size_t>(max_outputs(settings)) * kToyVocabSize) {}

float* SchedulerRig::forward() {
  ++num_queued_passes;
  backend.queue([this](const kernels::StepLayout& layout) { compute(layout); });
  return logits_.data();
}

void SchedulerRig::compute(const kernels::StepLayout& layout) {
  steps.push_back(layout);
  check_pages(layout);
  std::set<int> slots;
  int row = 0;
  size_t num_outputs = 0;
  for (const kernels::Run& run : layout.runs) {
    expect(run.num_rows > 0 && slots.insert(run.slot).second, "each run has rows and a slot of its own");
    const int end = run.first_position + run.num_rows;
    expect(end <= settings.context_tokens, "a run stays within the context");
    expect(run.num_drafts < run.num_rows && run.num_drafts <= settings.drafts.max_drafts, "drafts follow an anchor");
    uint64_t hash = resume(layout, run);
    SlotState& state = slot_state(run.slot);
    for (int position = run.first_position; position < end; ++position, ++row) {
      const TokenId token = cached_token(caches, layout, run, position) = layout.tokens.at(row);
      hash = extend_hash(hash, token);
      if (position < end - run.num_drafts) {
        state.hash = hash;
      } else {
        state.logged.at(state.num_logged++) = token;
      }
      if (std::ranges::count(layout.output_rows, row) > 0)
        write_logits(hash, &logits_.at(num_outputs++ * kToyVocabSize));
    }
  }
  expect(row == layout.num_rows() && num_outputs == layout.output_rows.size(), "rows and outputs belong to runs");
}

void SchedulerRig::check_pages(const kernels::StepLayout& layout) const {
  for (const kernels::Run& run : layout.runs) {
    for (int i = run.first_position / kPageTokens; i < pages_for(run.first_position + run.num_rows); ++i) {
      expect(std::ranges::count(layout.pages, layout.pages.at(run.first_page + i)) == 1,
             "a written page is not shared");
    }
  }
}

SchedulerRig::SlotState& SchedulerRig::slot_state(int slot) {
  return settings.is_recurrent ? *kernels::pool_item<SlotState>(caches.slots.view(0), slot) : no_state_ = {};
}

// Folds the accepted drafts into the slot's hash, and returns it.
uint64_t SchedulerRig::resume(const kernels::StepLayout& layout, const kernels::Run& run) {
  uint64_t hash = 0;
  for (int at = 0; at < run.first_position; ++at) hash = extend_hash(hash, cached_token(caches, layout, run, at));
  if (!settings.is_recurrent) return hash;
  SlotState& state = slot_state(run.slot);
  if (run.first_position == 0) state = {};
  expect(run.num_accepted_drafts <= std::exchange(state.num_logged, 0), "only logged drafts are accepted");
  for (int i = 0; i < run.num_accepted_drafts; ++i) state.hash = extend_hash(state.hash, state.logged.at(i));
  expect(hash == state.hash, "the pages and the slot hold the same tokens");
  return hash;
}

Client& SchedulerRig::submit(Request request) {
  auto client = std::make_unique<Client>(Client{request});
  client->generation = loop.submit(std::move(request), [&num_wakes = client->num_wakes] { ++num_wakes; });
  return *clients.emplace_back(std::move(client));
}

void SchedulerRig::run_until_idle(const Client* deaf) {
  for (bool is_busy = true; is_busy;) {
    expect(steps.size() < 100'000, "the work comes to an end");
    is_busy = loop.advance();
    for (const auto& client : clients) {
      if (client.get() != deaf && client->read()) is_busy = true;
    }
  }
}

std::vector<TokenId> SchedulerRig::expected_tokens(const Request& request) const {
  kernels::ReferenceBackend sampler(1);
  sampler.prepare({.max_rows = 1, .max_runs = 1, .max_outputs = 1, .vocab_size = kToyVocabSize}, nullptr);
  sampler.set_step({{{1}}, {0}, {0}, {0}});
  std::vector<TokenId> tokens = request.prompt;
  uint64_t hash = hash_of(tokens);
  std::vector<TokenId> generated;
  std::string text;
  while (std::ssize(generated) != request.max_new_tokens) {
    if (std::ssize(tokens) == settings.context_tokens) {
      if (!request.shifts_context) break;
      const ContextShift shift(request, static_cast<int>(request.prompt.size()), settings.context_tokens,
                               /*adds_bos=*/false);
      const auto first_discarded = tokens.begin() + shift.num_kept_tokens;
      tokens.erase(first_discarded, first_discarded + shift.num_discarded_tokens);
      hash = hash_of(tokens);
    }
    std::vector<float> logits(kToyVocabSize);
    write_logits(hash, logits.data());
    sampler.sample(logits.data(), std::vector{sample_request(request, tokens, generated)});
    const TokenId token = sampler.collect().front().chosen.token;
    tokens.push_back(token);
    generated.push_back(token);
    hash = extend_hash(hash, token);
    if (!tokenizer.is_control(token)) text += tokenizer.piece(token);
    const auto is_reached = [&](const std::string& stop) { return text.ends_with(stop); };
    if (std::ranges::count(end_tokens(request), token) > 0 || std::ranges::any_of(request.stop_strings, is_reached))
      break;
  }
  return generated;
}

Request plain_request(int prompt_tokens, int max_new_tokens) {
  Request request{.max_new_tokens = max_new_tokens, .sampling = {.seed = prompt_tokens}, .ignore_end_tokens = true};
  for (int i = 0; i < prompt_tokens; ++i) request.prompt.push_back(i % 26);
  return request;
}

}  // namespace outrider::testing
