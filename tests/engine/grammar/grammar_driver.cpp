// Tries patterns for programs in other languages. Takes the GGUF file whose vocabulary to use, or uses a small one.
//
// Each line of input is {"pattern": P, "texts": [...], "num_walks": N}, where P is {"schema": text, "notation": "xml"},
// {"gbnf": text}, {"literal": text}, {"free_text": [markers]}, {"sequence": [P]}, {"choice": [P]} or {"repeat": P}.
// Each line of output is {"error": message}, or has `matches`, `walks`, `compile_us`, and the texts' `mask_us`.
#include <ctime>
#include <iostream>

#include "engine/formats/gguf_header.h"
#include "engine/grammar/json_tree.h"
#include "engine/grammar/text_rules.h"
#include "kernels/sampling.h"
#include "tests/engine/grammar/rig.h"

namespace outrider::test {
namespace {

using engine::Pattern;
using engine::grammar::json_quoted;
using engine::grammar::JsonNode;

Pattern read_pattern(const JsonNode& description) {
  const JsonNode& value = *description.children.at(0);
  if (value.key == "gbnf") return Pattern::gbnf(value.text);
  if (value.key == "literal") return Pattern::literal(value.text);
  if (value.key == "repeat") return Pattern::repeat(read_pattern(value), 0);
  if (value.key == "schema") {
    const bool is_xml = description.find("notation") != nullptr;
    return Pattern::value(value.text, is_xml ? engine::Notation::kXmlParameters : engine::Notation::kJson);
  }
  if (value.key == "free_text") {
    Pattern text = Pattern::free_text({});
    for (const JsonNode* marker : value.children) text.excluded.push_back(marker->text);
    return text;
  }
  Pattern group = value.key == "choice" ? Pattern::choice({}) : Pattern::sequence({});
  for (const JsonNode* part : value.children) group.parts.push_back(read_pattern(*part));
  return group;
}

// Of CPU time, which a busy machine distorts less.
template <typename Action>
std::string microseconds_of(const Action& action) {
  const auto now = [] {
    timespec time{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return int64_t{time.tv_sec} * 1'000'000'000 + time.tv_nsec;
  };
  const int64_t start = now();
  action();
  return std::to_string(static_cast<double>(now() - start) / 1000);
}

void append_item(std::string& list, const std::string& item) { list += (list.empty() ? "" : ",") + item; }

bool match_timed(const GrammarRig& rig, const Pattern& pattern, const std::string& text, std::string& times) {
  const std::unique_ptr<engine::TokenConstraint> constraint = rig.start(pattern);
  std::vector<uint32_t> mask(kernels::mask_words(rig.vocab_size));
  std::vector<TokenId> tokens = rig.tokenizer.encode(text);
  tokens.push_back(rig.end_token());
  bool fits = true;
  for (size_t i = 0; fits && i < tokens.size(); ++i) {
    append_item(times, microseconds_of([&] {
                  fits = constraint->fill_mask(mask) && kernels::is_allowed(mask.data(), tokens[i]) &&
                         constraint->accept(tokens[i]);
                }));
  }
  return fits;
}

std::string answer(const GrammarRig& rig, const JsonNode& request) {
  const Pattern pattern = read_pattern(*request.find("pattern"));
  std::string error;
  const std::string compile_time = microseconds_of([&] { error = rig.error(pattern); });
  if (!error.empty()) return R"({"error":)" + json_quoted(error) + "}";
  std::string matches;
  std::string mask_times;
  for (const JsonNode* text : request.find("texts")->children) {
    append_item(matches, match_timed(rig, pattern, text->text, mask_times) ? "true" : "false");
  }
  std::mt19937 random(1);
  std::string walks;
  for (int i = 0; i < request.find("num_walks")->number; ++i) {
    if (const auto text = rig.walk({.pattern = pattern}, random, /*tries_every_token=*/false)) {
      append_item(walks, json_quoted(*text));
    }
  }
  return R"({"matches":[)" + matches + R"(],"walks":[)" + walks + R"(],"compile_us":)" + compile_time +
         R"(,"mask_us":[)" + mask_times + "]}";
}

}  // namespace
}  // namespace outrider::test

int main(int argc, char** argv) {
  using namespace outrider;
  const test::GrammarRig rig(argc > 1 ? engine::read_gguf_header(engine::InputFile(argv[1])).metadata
                                      : test::grammar_vocabulary());
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << test::answer(rig, engine::grammar::JsonTree(line).root()) << std::endl;
  }
}
