// How each family of models writes tool calls and reasoning.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/grammar/pattern.h"

namespace outrider::server::chat {

// Where a reply is. It leaves kStart with its first text that is not white space.
enum class Place : uint8_t { kStart = 1, kReasoning = 2, kAnswer = 4 };

// Text that means something in a reply. Its spellings are forms, as form.h defines them.
struct Marker {
  enum class Effect : uint8_t { kOpenReasoning, kOpenAnswer, kRestart, kNothing, kEndReply, kCall };
  enum class Body : uint8_t { kEmpty, kJson, kXml, kGemma, kKeywords, kCode };
  static constexpr unsigned kAtStart = 1, kInReasoning = 2, kOutsideReasoning = 5, kAnywhere = 7;

  std::string_view head;
  Effect effect = Effect::kNothing;
  unsigned places = kAnywhere;  // a set of Place
  // A call's arguments follow the head, and the tail follows them.
  Body body = Body::kEmpty;
  std::string_view tail;
  // After this head, sampling holds the call to its syntax. So it can be passed on before it is complete.
  bool is_enforced = false;
};

enum class Layout : uint8_t {
  kTagged,      // calls stand in the text, between tags
  kWholeReply,  // a reply is calls or text
  kRecipients,  // each part of a reply begins with whom it is for
  kChannels,    // a reply is several messages, each with a header
};

struct ReasoningTags {
  std::string_view opening;  // empty if the model does not reason
  std::string_view closing;
};

struct Family {
  std::string_view name;
  // All of these occur, white space aside, in the family's templates or in their rendering of a call to kProbeTool.
  std::vector<std::string_view> signature;
  Layout layout = Layout::kTagged;
  // A call as the model was trained to write it, with * for the name.
  std::string_view call_opening;
  engine::Notation notation = engine::Notation::kJson;
  std::string_view call_closing;
  std::string_view call_separator;
  // The start of call_opening that commits the model to a call. It is more than a tag, which may just be mentioned.
  std::string_view trigger;
  ReasoningTags reasoning;       // if the family has its own
  std::vector<Marker> markers;   // the first that fits counts
  std::string_view inner_words;  // further text in calls that a vocabulary may have control tokens for
  std::vector<std::string_view> end_words;
};

struct Syntax {
  const Family* family = nullptr;
  ReasoningTags reasoning;
  std::vector<Marker> markers;  // the family's, and those of the reasoning

  [[nodiscard]] bool has_calls() const { return !family->call_opening.empty(); }
  // Whether a control token of this spelling is part of the syntax.
  [[nodiscard]] bool uses(std::string_view spelling) const;
};

inline constexpr std::string_view kProbeTool = "probed_tool";
inline constexpr std::string_view kPythonTag = "<|python_tag|>";
inline constexpr std::string_view kPythonTool = "python";  // the one that takes bare code

// `rendered_call` is the template's text for a conversation with a call to kProbeTool, or empty.
[[nodiscard]] Syntax recognise_syntax(std::string_view template_source, std::string_view rendered_call);
// The same reasoning with Hermes' calls, to force a call on a model whose own way is unknown.
[[nodiscard]] Syntax with_generic_calls(const Syntax& syntax);

// A family's text with the name in place of its *.
[[nodiscard]] std::string spell(std::string_view text, std::string_view tool_name);

}  // namespace outrider::server::chat
