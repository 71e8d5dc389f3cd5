#include "engine/memory/ledger.h"

namespace outrider::engine {

std::string_view purpose_name(Purpose purpose) {
  switch (purpose) {
    case Purpose::kWeights:
      return "weights";
    case Purpose::kActivations:
      return "activations";
    case Purpose::kWorkspace:
      return "workspace";
    case Purpose::kStaging:
      return "staging";
    case Purpose::kKvCache:
      return "kv_cache";
    case Purpose::kRecurrentState:
      return "recurrent_state";
    case Purpose::kSnapshots:
      return "snapshots";
    case Purpose::kDrafts:
      return "drafts";
    case Purpose::kDriver:
      return "driver";
    case Purpose::kGraphs:
      return "graphs";
    case Purpose::kProgram:
      return "program";
    case Purpose::kRequests:
      return "requests";
    case Purpose::kLoading:
      return "loading";
  }
  return "unknown";
}

std::vector<MemoryUse> Ledger::entries() const {
  const std::lock_guard lock(mutex_);
  std::vector<MemoryUse> result;
  for (const auto& [account, num_bytes] : bytes_) {
    result.push_back({account.first, std::string(purpose_name(account.second)), num_bytes});
  }
  return result;
}

Charge::Charge(Ledger& ledger, std::string pool, Purpose purpose, size_t num_bytes)
    : ledger_(ledger), account_(ledger.only_pool_.value_or(std::move(pool)), purpose) {
  set(num_bytes);
}

void Charge::set(size_t num_bytes) {
  if (num_bytes == num_bytes_) return;
  const std::lock_guard lock(ledger_.mutex_);
  size_t& total = ledger_.bytes_[account_];
  total = total - num_bytes_ + num_bytes;
  num_bytes_ = num_bytes;
}

}  // namespace outrider::engine
