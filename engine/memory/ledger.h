// The account of every byte that the engine holds, by pool and purpose.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/engine.h"

namespace outrider::engine {

enum class Purpose {
  kWeights,
  kActivations,
  kWorkspace,
  kStaging,
  kKvCache,
  kRecurrentState,
  kSnapshots,
  kDrafts,
  // The plan allows for these, but others allocate them, so they are never charged.
  kDriver,
  kGraphs,
  kProgram,
  kRequests,
  kLoading,
};

// As metrics spell it.
std::string_view purpose_name(Purpose purpose);

// Safe to use from any thread. Only a Charge changes it.
class Ledger {
 public:
  // Where the GPU and the host share one pool, every charge goes to it.
  explicit Ledger(std::optional<std::string> only_pool = {}) : only_pool_(std::move(only_pool)) {}

  // Pools of state ask this before they grow, since others may have taken what the plan counted on. It is set while no
  // other thread uses the ledger.
  std::function<bool(const std::string& pool, size_t num_bytes)> has_room_for;

  // One entry for each pool and purpose that has ever been charged.
  [[nodiscard]] std::vector<MemoryUse> entries() const;

 private:
  friend class Charge;
  using Account = std::pair<std::string, Purpose>;

  std::optional<std::string> only_pool_;
  mutable std::mutex mutex_;
  std::map<Account, size_t> bytes_;
};

// Bytes entered in a ledger for as long as this lives. The ledger must outlive it.
class Charge {
 public:
  Charge(Ledger& ledger, std::string pool, Purpose purpose, size_t num_bytes);
  Charge(const Charge&) = delete;
  Charge& operator=(const Charge&) = delete;
  ~Charge() { set(0); }

  void set(size_t num_bytes);
  [[nodiscard]] bool has_room_for(size_t num_more_bytes) const {
    return !ledger_.has_room_for || ledger_.has_room_for(account_.first, num_more_bytes);
  }
  [[nodiscard]] size_t num_bytes() const { return num_bytes_; }

 private:
  Ledger& ledger_;
  Ledger::Account account_;
  size_t num_bytes_ = 0;
};

}  // namespace outrider::engine
