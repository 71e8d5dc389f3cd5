// Input: a saved slot, or only its header, which then needs no checksum to be read.
#include "engine/slots/slot_file.h"

#include "tests/fuzz/fuzz.h"
#include "tests/temp_folder.h"

namespace outrider::fuzz {
namespace {

constexpr int kSlotContextTokens = 1000;

void try_slot_file(std::string_view bytes) {
  static const test::TempFolder folder;
  folder.write("slot", std::string(bytes));
  const engine::OpenFile file = engine::open_saved_file(folder.path(), "slot");
  engine::SlotReader reader(file, kSlotContextTokens);
  require(reader.header().state_bytes() < bytes.size(), "the state lies within the file");
  std::vector<std::byte> state(reader.header().state_bytes());
  reader.read(state);
  reader.finish();
}

void try_slot_header(std::string_view bytes) {
  const engine::SlotHeader header = engine::decode_slot_header(bytes);
  require(engine::encode_slot_header(header) == bytes, "a header has one spelling");
  require(header.num_state_tokens <= std::ssize(header.tokens), "state covers only known tokens");
  for (const int position : header.snapshot_positions) {
    require(position > 0 && position <= header.num_state_tokens, "a snapshot lies within the pages");
  }
}

}  // namespace

void try_input(std::string_view input) {
  for (const auto attempt : {try_slot_file, try_slot_header}) {
    try {
      attempt(input);
    } catch (const engine::SlotRefusal&) {
      continue;
    }
  }
}

}  // namespace outrider::fuzz
