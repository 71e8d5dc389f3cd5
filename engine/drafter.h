// What the step loop asks of a drafter. speculative/ implements it, and LoadedModel::drafter holds the one in use.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels/backend.h"

namespace outrider::engine {

struct DrafterInfo {
  std::string name;    // as --spec-type spells it: "draft-mtp"
  int max_drafts = 0;  // for one sequence in one round; the settings, the file and the plan all allow it
  // Drafts stay on the device, where Backend::read_drafts gives their tokens and confidences.
  bool is_on_device = false;
  // A confidence estimates the chance of acceptance, given that the drafts before were accepted. Otherwise it is only
  // the drafter's own probability of its choice.
  bool has_calibrated_confidence = false;
  // One pass yields all of a sequence's drafts. Otherwise each draft costs a pass.
  bool drafts_in_one_pass = false;
};

// One sequence's wish. The target has processed all positions before the anchor's, and none from it on.
struct DraftRequest {
  uint64_t sequence_id = 0;  // tells a slot's sequences apart
  int slot = 0;
  TokenId anchor = 0;  // may be kernels::kLastSampled for a drafter on the device
  int position = 0;    // the anchor's
  // Covers what verification will write, the anchor and `num_drafts` positions more. See also Drafter::num_positions.
  std::span<const int32_t> pages;
  int num_drafts = 0;  // 1 to DrafterInfo::max_drafts
  // The settings of the row that will judge draft 1. Empty for greedy drafts.
  std::optional<kernels::SampleSettings> sampling;
  std::span<const TokenId> tokens;  // the whole sequence, ending with the anchor; only for a drafter on the host
};

// Used by the engine's thread alone.
class Drafter {
 public:
  Drafter() = default;
  Drafter(const Drafter&) = delete;
  Drafter& operator=(const Drafter&) = delete;
  virtual ~Drafter() = default;

  [[nodiscard]] virtual const DrafterInfo& info() const = 0;

  // How many positions, counting the anchor's, a sequence's pages should cover in a call whose longest request is for
  // `max_num_drafts`. A sequence with fewer still gets its drafts, at the price of a further pass.
  [[nodiscard]] virtual int num_positions(int /*max_num_drafts*/) const { return 0; }

  // For each request, the tokens of the rows that follow the anchor in the target's step. A drafter on the device
  // queues its passes, reads no result, and returns kernels::draft_token(1 to num_drafts). One on the host returns
  // real tokens, perhaps fewer or none. Any number of requests may come at once, each for a slot of its own.
  [[nodiscard]] virtual std::vector<std::vector<TokenId>> propose(std::span<const DraftRequest> requests) = 0;
};

}  // namespace outrider::engine
