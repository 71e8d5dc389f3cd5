// The file of a saved slot, as docs/caching.md defines it. Every later release must read version 1.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/slots/digest.h"
#include "engine/slots/folder.h"
#include "kernels/dtype.h"

namespace outrider::engine {

// One layer's share of a page or a snapshot.
struct StatePart {
  bool operator==(const StatePart&) const = default;

  Digest tag{};  // of all but the weights, the adapters and the tokens that decides what its bytes mean
  uint32_t num_bytes = 0;
};

struct AppliedAdapter {
  bool operator==(const AppliedAdapter&) const = default;

  Digest identity{};
  float scale = 0;
};

struct SlotHeader {
  bool operator==(const SlotHeader&) const = default;
  [[nodiscard]] uint64_t state_bytes() const;

  Digest weights{};
  std::vector<AppliedAdapter> adapters;
  std::vector<TokenId> tokens;
  int32_t num_prompt_tokens = 0;
  int32_t num_state_tokens = 0;  // the first tokens, which the pages cover
  int32_t num_pages = 0;
  std::vector<StatePart> page_parts;
  std::vector<int32_t> snapshot_positions;  // rising
  std::vector<StatePart> snapshot_parts;
};

[[nodiscard]] std::string encode_slot_header(const SlotHeader& header);
// Throws SlotRefusal. Token ids are not checked.
[[nodiscard]] SlotHeader decode_slot_header(std::string_view bytes);

class SlotWriter {
 public:
  SlotWriter(const OpenFile& file, const SlotHeader& header);

  // The state, in pieces of any size.
  void write(std::span<const std::byte> bytes);
  // Returns the file's size.
  uint64_t finish();

 private:
  void write_checksum();

  const OpenFile& file_;
  Hasher hasher_;
};

// Every method throws SlotRefusal.
class SlotReader {
 public:
  // Checks the header and the file's size. `context_tokens` bounds the memory that it takes.
  SlotReader(const OpenFile& file, int context_tokens);

  [[nodiscard]] const SlotHeader& header() const { return header_; }
  // The state, in pieces of any size. It is known to be sound only once `finish` has returned.
  void read(std::span<std::byte> bytes);
  // Then the state can be read again from its start.
  void finish();

 private:
  [[nodiscard]] uint32_t read_preamble();
  void check_checksum();

  const OpenFile& file_;
  Hasher hasher_;
  uint64_t offset_ = 0;
  SlotHeader header_;
  Hasher hasher_at_state_;
  uint64_t state_offset_ = 0;
};

}  // namespace outrider::engine
