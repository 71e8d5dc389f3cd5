// How likely a model is to answer with each of a few labels, for several prompts that begin alike.
#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "server/api/routes.h"
#include "server/api/tally.h"

namespace outrider::server::api {

using Label = std::vector<TokenId>;

struct Ballot {
  std::vector<TokenId> prompt_end;  // what follows the shared tokens
  std::vector<Label> labels;        // none begins with another
};

struct Ballots {
  std::vector<TokenId> shared_tokens;
  std::vector<Ballot> ballots;
};

// A label's probability is that of sampling it where only the labels are allowed: wherever they part, the next tokens
// that they offer share the whole probability. Each such fork is a request for one token. A token that is not among
// its best gets a request of its own, which is made to choose it.
class LabelScorer {
 public:
  // Throws ApiError for labels that cannot be told apart. `tally` gets a part for each ballot.
  LabelScorer(const Service& service, Tally& tally, Ballots ballots, std::vector<float> adapter_scales,
              http::Wake wake);

  // Takes what the engine has, gives it more, and returns whether all is done. Throws ApiError and QueueFull.
  [[nodiscard]] bool advance();
  // One for each label, once all is done.
  [[nodiscard]] std::vector<double> probabilities(size_t ballot) const;
  // Of all requests together.
  [[nodiscard]] int64_t num_computed_tokens() const { return num_computed_tokens_; }

 private:
  struct Branch {
    TokenId token = 0;
    std::vector<size_t> labels;
    std::optional<float> logprob;
  };
  struct Fork {
    size_t ballot = 0;
    Label path;
    std::vector<Branch> branches;
  };
  struct Reading {
    Fork* fork = nullptr;      // null only reads the shared tokens
    Branch* forced = nullptr;  // or null
    std::unique_ptr<engine::Generation> generation;
  };

  void add_forks(size_t ballot, const std::vector<size_t>& labels, const Label& path);
  [[nodiscard]] engine::Request make_request(const Reading& reading) const;
  void submit_more();
  // Returns whether it has finished.
  [[nodiscard]] bool take_output(const Reading& reading);
  void queue_forks();
  void count_ballots();

  const Service& service_;
  Tally& tally_;
  Ballots ballots_;
  http::Wake wake_;
  std::vector<float> adapter_scales_;
  std::vector<Fork> forks_;
  std::deque<Reading> waiting_;
  std::list<Reading> running_;
  int64_t num_computed_tokens_ = 0;
  std::optional<double> queue_seconds_;  // of the first request to finish
};

}  // namespace outrider::server::api
