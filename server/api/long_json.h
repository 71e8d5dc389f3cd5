// A JSON body whose long lists are written only as it is sent. As one tree, each entry would take hundreds of bytes.
#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "server/api/json.h"

namespace outrider::server::api {

// A body up to the first size goes out whole, and a longer one as a partial response, with parts of the second.
inline constexpr size_t kMaxWholeBodyBytes = size_t{1} << 20U;
inline constexpr size_t kBodyPartBytes = size_t{128} << 10U;

struct JsonList {
  size_t size = 0;
  std::function<Json(size_t)> entry;
};

class LongJson {
 public:
  // Returns what stands for the list in the document. Whatever its entries read must outlive this.
  [[nodiscard]] Json put_off(JsonList list);
  // Once, before writing.
  void set_document(const Json& document);
  // Appends until `text` has about `max_bytes`, and returns whether the document has ended.
  [[nodiscard]] bool write(std::string& text, size_t max_bytes);

 private:
  // Text, and then a list's entries without its brackets.
  struct Stretch {
    std::string text;
    JsonList list;
    size_t num_written_bytes = 0;
    size_t num_written_entries = 0;
  };

  void add(const Json& value);

  std::vector<JsonList> lists_;
  std::deque<Stretch> stretches_;
};

// Put off if there is a `body`, and otherwise made at once, as for a stream's event.
[[nodiscard]] Json list_json(LongJson* body, JsonList list);

}  // namespace outrider::server::api
