#include "engine/slots/slot_file.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>

#include "engine/concat.h"

namespace outrider::engine {
namespace {

static_assert(std::endian::native == std::endian::little);
static_assert(sizeof(StatePart) == 20 && sizeof(AppliedAdapter) == 20 && sizeof(TokenId) == 4, "stored as they are");

constexpr std::string_view kSlotMagic = "OUTRSLOT";
constexpr std::string_view kLlamaServerMagic = "qsgg";
constexpr uint32_t kSlotFileVersion = 1;
constexpr uint64_t kSlotTableBytes = uint64_t{1} << 20U;  // what a header may have beside its tokens
constexpr size_t kMaxStateParts = 4096;
constexpr size_t kMaxSavedSnapshots = 4096;
constexpr uint64_t kMaxSavedItemBytes = uint64_t{1} << 36U;
constexpr int32_t kMaxSavedPages = 1 << 26;  // with the limits above, no size overflows

struct SlotPreamble {
  std::array<char, kSlotMagic.size()> magic{};
  uint32_t version = 0;
  uint32_t header_bytes = 0;
};

void require_sound(bool holds, const char* fault) {
  if (!holds) throw SlotRefusal(concat("it is damaged: ", fault));
}

// A list is its length, and then its elements.
class HeaderEncoder {
 public:
  template <typename Value>
  void operator()(const Value& value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  template <typename Value>
  void operator()(const std::vector<Value>& list) {
    (*this)(static_cast<uint32_t>(list.size()));
    for (const Value& value : list) (*this)(value);
  }

  std::string bytes;
};

class HeaderDecoder {
 public:
  explicit HeaderDecoder(std::string_view bytes) : rest(bytes) {}

  template <typename Value>
  void operator()(Value& value) {
    require_sound(rest.size() >= sizeof value, "its header ends early");
    std::memcpy(&value, rest.data(), sizeof value);
    rest.remove_prefix(sizeof value);
  }
  template <typename Value>
  void operator()(std::vector<Value>& list) {
    uint32_t length = 0;
    (*this)(length);
    require_sound(length <= rest.size() / sizeof(Value), "its header ends early");
    list.resize(length);
    for (Value& value : list) (*this)(value);
  }

  std::string_view rest;
};

// In the file's order.
void visit_fields(auto& header, auto& visit) {
  visit(header.weights);
  visit(header.adapters);
  visit(header.tokens);
  visit(header.num_prompt_tokens);
  visit(header.num_state_tokens);
  visit(header.num_pages);
  visit(header.page_parts);
  visit(header.snapshot_positions);
  visit(header.snapshot_parts);
}

uint64_t bytes_of_parts(std::span<const StatePart> parts) {
  uint64_t num_bytes = 0;
  for (const StatePart& part : parts) num_bytes += part.num_bytes;
  return num_bytes;
}

bool are_sound(std::span<const StatePart> parts) {
  return parts.size() <= kMaxStateParts && bytes_of_parts(parts) <= kMaxSavedItemBytes &&
         std::ranges::count(parts, 0U, &StatePart::num_bytes) == 0;
}

void check_slot_header(const SlotHeader& header) {
  const auto is_within = [](int64_t value, int64_t most) { return value >= 0 && value <= most; };
  require_sound(is_within(header.num_prompt_tokens, std::ssize(header.tokens)) &&
                    is_within(header.num_state_tokens, std::ssize(header.tokens)) &&
                    is_within(header.num_pages, std::min(header.num_state_tokens, kMaxSavedPages)),
                "its counts contradict each other");
  require_sound(are_sound(header.page_parts) && are_sound(header.snapshot_parts), "its layers have impossible sizes");
  const std::vector<int32_t>& positions = header.snapshot_positions;
  require_sound(positions.size() <= kMaxSavedSnapshots &&
                    std::ranges::adjacent_find(positions, std::greater_equal()) == positions.end() &&
                    (positions.empty() || (positions.front() > 0 && positions.back() <= header.num_state_tokens)),
                "its snapshots are out of place");
  for (const AppliedAdapter& adapter : header.adapters) {
    require_sound(std::isfinite(adapter.scale), "an adapter's scale is no number");
  }
}

}  // namespace

uint64_t SlotHeader::state_bytes() const {
  return num_pages * bytes_of_parts(page_parts) + snapshot_positions.size() * bytes_of_parts(snapshot_parts);
}

std::string encode_slot_header(const SlotHeader& header) {
  HeaderEncoder encoder;
  visit_fields(header, encoder);
  return std::move(encoder.bytes);
}

SlotHeader decode_slot_header(std::string_view bytes) {
  SlotHeader header;
  HeaderDecoder decoder(bytes);
  visit_fields(header, decoder);
  require_sound(decoder.rest.empty(), "its header is too long");
  check_slot_header(header);
  return header;
}

SlotWriter::SlotWriter(const OpenFile& file, const SlotHeader& header) : file_(file) {
  const std::string bytes = encode_slot_header(header);
  SlotPreamble preamble{.version = kSlotFileVersion, .header_bytes = static_cast<uint32_t>(bytes.size())};
  std::ranges::copy(kSlotMagic, preamble.magic.begin());
  write(std::as_bytes(std::span(&preamble, 1)));
  write(std::as_bytes(std::span(bytes)));
  write_checksum();
}

void SlotWriter::write(std::span<const std::byte> bytes) {
  hasher_.add(bytes);
  file_.append(bytes);
}

void SlotWriter::write_checksum() {
  const Digest checksum = hasher_.digest();
  write(std::as_bytes(std::span(checksum)));
}

uint64_t SlotWriter::finish() {
  write_checksum();
  return file_.num_bytes();
}

SlotReader::SlotReader(const OpenFile& file, int context_tokens) : file_(file) {
  const uint32_t header_bytes = read_preamble();
  const std::string too_long = concat("its tokens leave no room in the context of ", context_tokens, "; raise -c");
  require_sound(header_bytes <= file_.num_bytes(), "it ends early");
  if (header_bytes > kSlotTableBytes + sizeof(TokenId) * context_tokens) throw SlotRefusal(too_long);
  std::string bytes(header_bytes, '\0');
  read(std::as_writable_bytes(std::span(bytes)));
  check_checksum();
  header_ = decode_slot_header(bytes);
  if (std::ssize(header_.tokens) >= context_tokens) throw SlotRefusal(too_long);
  const uint64_t whole_bytes = offset_ + header_.state_bytes() + sizeof(Digest);
  require_sound(file_.num_bytes() >= whole_bytes, "it ends early");
  require_sound(file_.num_bytes() == whole_bytes, "it goes on past its end");
  hasher_at_state_ = hasher_;
  state_offset_ = offset_;
}

uint32_t SlotReader::read_preamble() {
  SlotPreamble preamble;
  read(std::as_writable_bytes(std::span(&preamble, 1)));
  const std::string_view magic(preamble.magic.data(), preamble.magic.size());
  if (magic.starts_with(kLlamaServerMagic)) throw SlotRefusal("it was saved by llama-server, whose format differs");
  if (magic != kSlotMagic) throw SlotRefusal("it is not a saved slot");
  if (preamble.version != kSlotFileVersion) {
    throw SlotRefusal(
        concat("it has format version ", preamble.version, ", and this release reads only version ", kSlotFileVersion));
  }
  return preamble.header_bytes;
}

void SlotReader::read(std::span<std::byte> bytes) {
  require_sound(file_.read(offset_, bytes), "it ends early");
  offset_ += bytes.size();
  hasher_.add(bytes);
}

void SlotReader::check_checksum() {
  const Digest expected = hasher_.digest();
  Digest stored{};
  read(std::as_writable_bytes(std::span(stored)));
  require_sound(stored == expected, "its checksum does not match");
}

void SlotReader::finish() {
  check_checksum();
  hasher_ = hasher_at_state_;
  offset_ = state_offset_;
}

}  // namespace outrider::engine
