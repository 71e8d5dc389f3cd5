// Rewrites of a conversation, for templates that would refuse it or leave parts of it out. Each works in place where it
// can, so that a longer conversation still begins with the same prompt.
#pragma once

#include <vector>

#include "server/chat/chat_message.h"

namespace outrider::server::chat {

using History = std::vector<ChatMessage>;

// Comes before all others, which keep the ranges up to date.
void mark_quoted_text(History& history);
// The system messages at the start become one, and later ones become the user's. One after a result joins that result,
// since templates take a user's message for the end of the tool loop, and drop the loop's reasoning.
void keep_one_system_message(History& history);
// Puts the system message at the start of the user's first.
void fold_system_message(History& history);
// Gives each call a message of its own, followed by its result.
void separate_calls(History& history);
// Gives each call an id of nine letters and digits, each result its call's id and name, and each reply some reasoning,
// if only an empty one.
void complete_messages(History& history);
// Joins neighbours of one role, and lets the user speak first.
void alternate_roles(History& history);
// Results become the user's text, and calls the assistant's, in Hermes' syntax.
void write_results_as_text(History& history);
void write_lone_results_as_text(History& history);  // only those that answer no call
void write_calls_as_text(History& history);
// For a template that takes reasoning in one field only, and refuses the markers of channels in any.
void suit_channels(History& history);

}  // namespace outrider::server::chat
