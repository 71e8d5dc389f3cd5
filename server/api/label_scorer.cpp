#include "server/api/label_scorer.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <utility>

#include "engine/slots.h"
#include "server/api/reply_parts.h"

namespace outrider::server::api {
namespace {

constexpr int kMaxRunningReadings = 32;  // each has its own copy of the prompt
constexpr float kForcingBias = 1e6F;
constexpr float kNeverChosen = std::numeric_limits<float>::lowest();

}  // namespace

LabelScorer::LabelScorer(const Service& service, Tally& tally, Ballots ballots, std::vector<float> adapter_scales,
                         http::Wake wake)
    : service_(service),
      tally_(tally),
      ballots_(std::move(ballots)),
      wake_(std::move(wake)),
      adapter_scales_(std::move(adapter_scales)) {
  for (size_t ballot = 0; ballot < ballots_.ballots.size(); ++ballot) {
    std::vector<size_t> labels(ballots_.ballots[ballot].labels.size());
    std::iota(labels.begin(), labels.end(), 0);
    add_forks(ballot, labels, {});
  }
  // Read by themselves, the shared tokens leave a recurrent model's state just where every question needs it.
  if (ballots_.shared_tokens.empty() || forks_.empty()) {
    queue_forks();
  } else {
    waiting_.emplace_back();
  }
  submit_more();
  tally_.open(ballots_.ballots.size());
}

// All of `labels` begin with `path`.
void LabelScorer::add_forks(size_t ballot, const std::vector<size_t>& labels, const Label& path) {
  if (labels.size() < 2) return;
  std::map<TokenId, std::vector<size_t>> labels_by_token;
  for (const size_t index : labels) {
    const Label& label = ballots_.ballots[ballot].labels[index];
    if (label.size() == path.size()) throw ApiError(501, "This model's tokens cannot tell the answers' labels apart");
    labels_by_token[label[path.size()]].push_back(index);
  }
  if (labels_by_token.size() > 1) {
    Fork& fork = forks_.emplace_back(Fork{ballot, path});
    for (const auto& [token, later_labels] : labels_by_token) fork.branches.push_back({token, later_labels});
  }
  for (const auto& [token, later_labels] : labels_by_token) {
    Label longer = path;
    longer.push_back(token);
    add_forks(ballot, later_labels, longer);
  }
}

void LabelScorer::queue_forks() {
  for (Fork& fork : forks_) waiting_.push_back({&fork});
}

engine::Request LabelScorer::make_request(const Reading& reading) const {
  engine::Request request{.prompt = ballots_.shared_tokens,
                          .max_new_tokens = 0,
                          .sampling = {.temperature = 0, .seed = 0},
                          .adapter_scales = adapter_scales_,
                          .slot_id = engine::kNoSlot};
  if (reading.fork == nullptr) return request;
  for (const auto* tokens : {&ballots_.ballots[reading.fork->ballot].prompt_end, &std::as_const(reading.fork->path)}) {
    request.prompt.insert(request.prompt.end(), tokens->begin(), tokens->end());
  }
  request.max_new_tokens = 1;
  request.num_top_logprobs = reading.forced != nullptr ? 0 : kernels::kMaxTopLogprobs;
  if (reading.forced != nullptr) request.sampling.logit_bias = {{reading.forced->token, kForcingBias}};
  return request;
}

void LabelScorer::submit_more() {
  const int max_running = std::clamp(service_.model.max_sequences, 1, kMaxRunningReadings);
  while (!waiting_.empty() && std::ssize(running_) < max_running) {
    try {
      waiting_.front().generation = service_.engine.submit(make_request(waiting_.front()), wake_);
    } catch (const engine::QueueFull&) {
      if (running_.empty()) throw;
      return;  // one of ours will leave its place
    }
    running_.push_back(std::move(waiting_.front()));
    waiting_.pop_front();
  }
}

bool LabelScorer::advance() {
  while (running_.remove_if([this](const Reading& reading) { return take_output(reading); }) > 0) submit_more();
  if (running_.empty()) count_ballots();
  return running_.empty();
}

// Each as one request that read its prompt and stopped, however many it took.
void LabelScorer::count_ballots() {
  for (const Ballot& ballot : ballots_.ballots) {
    tally_.count({.reason = engine::FinishReason::kEndToken,
                  .num_prompt_tokens = static_cast<int>(ballots_.shared_tokens.size() + ballot.prompt_end.size()),
                  .queue_seconds = queue_seconds_.value_or(0)});
  }
}

bool LabelScorer::take_output(const Reading& reading) {
  const engine::Output output = reading.generation->take();
  if (reading.fork != nullptr && !output.tokens.empty()) {
    const engine::TokenEvent& event = output.tokens.front();
    for (Branch& branch : reading.fork->branches) {
      const auto top = std::ranges::find(event.top_logprobs, branch.token, &kernels::TokenLogprob::token);
      if (top != event.top_logprobs.end()) branch.logprob = finite_logprob(top->logprob);
    }
    if (reading.forced != nullptr && event.token == reading.forced->token) {
      reading.forced->logprob = finite_logprob(event.logprob);
    }
  }
  if (!output.finish) return false;
  tally_.check(*output.finish);
  if (!queue_seconds_) queue_seconds_ = output.finish->queue_seconds;
  num_computed_tokens_ += output.finish->num_prompt_tokens - output.finish->num_cached_tokens;
  if (reading.fork == nullptr) {
    queue_forks();
  } else if (reading.forced == nullptr) {
    // They go first, while the cache is sure to have the question.
    for (Branch& branch : reading.fork->branches) {
      if (!branch.logprob) waiting_.push_front({reading.fork, &branch});
    }
  }
  return true;
}

// A token that not even a request of its own chose is one that the model's file bans.
std::vector<double> LabelScorer::probabilities(size_t ballot) const {
  const auto logprob_of = [](const Branch& branch) { return double{branch.logprob.value_or(kNeverChosen)}; };
  std::vector<double> result(ballots_.ballots[ballot].labels.size(), 1);
  for (const Fork& fork : forks_) {
    if (fork.ballot != ballot) continue;
    const double best = logprob_of(*std::ranges::max_element(fork.branches, {}, logprob_of));
    double total = 0;
    for (const Branch& branch : fork.branches) total += std::exp(logprob_of(branch) - best);
    for (const Branch& branch : fork.branches) {
      for (const size_t label : branch.labels) result[label] *= std::exp(logprob_of(branch) - best) / total;
    }
  }
  return result;
}

}  // namespace outrider::server::api
