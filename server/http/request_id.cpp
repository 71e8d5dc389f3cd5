#include "server/http/request_id.h"

#include <algorithm>
#include <random>
#include <utility>

namespace outrider::server::http {
namespace {

constexpr size_t kMaxIdBytes = 64;
constexpr size_t kNewIdDigits = 16;

thread_local std::string_view id_in_scope;

bool suits_id(char c) {
  return (c >= '0' && c <= '9') || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '-' || c == '.' || c == '_';
}

std::mt19937_64 seeded_generator() {
  std::random_device device;
  std::seed_seq seeds{device(), device(), device(), device()};
  return std::mt19937_64(seeds);
}

}  // namespace

std::string choose_request_id(std::string_view offered) {
  if (!offered.empty() && offered.size() <= kMaxIdBytes && std::ranges::all_of(offered, suits_id)) {
    return std::string(offered);
  }
  thread_local std::mt19937_64 generator = seeded_generator();
  std::string id;
  for (auto bits = generator(); id.size() < kNewIdDigits; bits /= 16) id += "0123456789abcdef"[bits % 16];
  return id;
}

RequestScope::RequestScope(std::string_view id) : outer_id_(std::exchange(id_in_scope, id)) {}

RequestScope::~RequestScope() { id_in_scope = outer_id_; }

std::string_view RequestScope::current_id() { return id_in_scope; }

}  // namespace outrider::server::http
