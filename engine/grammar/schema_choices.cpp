#include "engine/grammar/schema_choices.h"

#include <algorithm>

namespace outrider::engine::grammar {
namespace {

class ExclusionProver {
 public:
  ExclusionProver(SchemaReader& reader, WorkLimit& work) : reader_(reader), work_(work) {}

  // Whether no value that is written for the one shape fits the other.
  bool excludes(const Shape& written, const Shape& other, int depth) {
    work_.spend(1);
    const uint8_t types = written.open_choice == nullptr ? written.written_types : written.types;
    const int common_types = types & other.types;
    if (common_types == 0 || have_different_values(written, other)) return true;
    if (depth == kMaxDepth) return false;
    if (written.open_choice != nullptr) {
      return each_branch(written, [&](const Shape& branch) { return excludes(branch, other, depth + 1); });
    }
    if (common_types == kObjectType && !written.values && differ_by_key(written, other, depth)) return true;
    return other.open_choice != nullptr &&
           each_branch(other, [&](const Shape& branch) { return excludes(written, branch, depth + 1); });
  }

 private:
  static constexpr int kMaxDepth = 4;

  bool have_different_values(const Shape& a, const Shape& b) {
    if (!a.values || !b.values) return false;
    work_.spend(a.values->size());
    return std::none_of(a.values->begin(), a.values->end(),
                        [&](const auto& entry) { return b.values->contains(entry.first); });
  }

  bool each_branch(const Shape& shape, const std::function<bool(const Shape&)>& test) {
    const JsonNodes& branches = shape.open_choice->children;
    return std::all_of(branches.begin(), branches.end(),
                       [&](const JsonNode* branch) { return test(reader_.shape(shape.choosing(branch))); });
  }

  bool differ_by_key(const Shape& written, const Shape& other, int depth) {
    const std::vector<std::string> named = written.named_keys();
    std::vector<std::string> keys = other.required_keys();
    work_.spend((4 + keys.size()) * (4 + named.size()));
    const auto is_unnamed = [&](const std::string& key) {
      return std::find(named.begin(), named.end(), key) == named.end();
    };
    const bool writes_other_keys = written.invites_other_keys() || written.has("patternProperties");
    if (!writes_other_keys && std::any_of(keys.begin(), keys.end(), is_unnamed)) return true;
    for (std::string& key : written.required_keys()) keys.push_back(std::move(key));
    return std::any_of(keys.begin(), keys.end(), [&](const std::string& key) {
      return excludes(reader_.shape(reader_.member(written, key)), reader_.shape(reader_.member(other, key)),
                      depth + 1);
    });
  }

  SchemaReader& reader_;
  WorkLimit& work_;
};

}  // namespace

bool has_exclusive_branches(const Shape& shape, SchemaReader& reader, WorkLimit& work) {
  std::vector<Shape> branches;
  for (const JsonNode* branch : shape.open_choice->children) branches.push_back(reader.shape(shape.choosing(branch)));
  ExclusionProver prover(reader, work);
  for (const Shape& written : branches) {
    for (const Shape& other : branches) {
      if (&written != &other && !prover.excludes(written, other, 0)) return false;
    }
  }
  return true;
}

}  // namespace outrider::engine::grammar
