// llama-server's routes for slots.
#include "engine/slots.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "engine/slots/folder.h"
#include "server/api/reply_parts.h"

namespace outrider::server::api {
namespace {

using SlotVerb = engine::SlotAction::Kind;

// Not decoded, since the values that count are plain words. Empty if it is absent.
std::string_view query_value(std::string_view query, std::string_view name) {
  while (!query.empty()) {
    const std::string_view pair = query.substr(0, query.find('&'));
    if (pair.starts_with(name) && pair.substr(name.size()).starts_with('=')) return pair.substr(name.size() + 1);
    query.remove_prefix(std::min(query.size(), pair.size() + 1));
  }
  return {};
}

engine::Slots& slots_of(const Service& service) {
  engine::Slots* slots = service.engine.slots();
  if (slots == nullptr) throw ApiError(501, "This model has no slots");
  return *slots;
}

void add_task(Json& slot, const engine::SlotTask& task, bool is_busy) {
  Json params = settings_json({.options = *task.options});
  for (const char* unknown : {"logit_bias", "stop", "stream"}) params.erase(unknown);
  const int max_new_tokens = task.options->max_new_tokens;
  slot["id_task"] = task.id;
  slot["n_prompt_tokens_processed"] = task.num_computed_tokens;
  slot["n_prompt_tokens_cache"] = task.num_cached_tokens;
  slot["params"] = std::move(params);
  slot["next_token"].push_back({{"has_next_token", is_busy},
                                {"has_new_line", task.has_new_line},
                                {"n_remain", max_new_tokens < 0 ? -1 : max_new_tokens - task.num_generated_tokens},
                                {"n_decoded", task.num_generated_tokens}});
}

int read_slot_id(std::string_view path) {
  const std::string_view digits = path.substr(path.rfind('/') + 1);
  int id = -1;
  if (std::from_chars(digits.data(), digits.data() + digits.size(), id).ptr != digits.data() + digits.size() ||
      id < 0) {
    throw ApiError(400, "Invalid slot ID " + quote(digits) + ": it must be a whole number, from 0");
  }
  return id;
}

SlotVerb read_slot_verb(std::string_view word) {
  if (word == "save") return SlotVerb::kSave;
  if (word == "restore") return SlotVerb::kRestore;
  if (word == "erase") return SlotVerb::kErase;
  throw ApiError(400, "Invalid action " + quote(word) + ": the query's action must be save, restore or erase");
}

const std::string& read_slot_filename(const Field& field) {
  try {
    engine::check_slot_filename(field.string());
  } catch (const engine::SlotRefusal& refusal) {
    throw ApiError(400, "Invalid filename " + quote(field.string()) + ": " + refusal.what());
  }
  return field.string();
}

class SlotReply final : public http::DeferredResponse {
 public:
  SlotReply(const Call& call, engine::SlotAction action)
      : path_(call.path), action_(std::move(action)), pending_(slots_of(call.service).start(action_, call.wake)) {}

  std::optional<http::Response> poll() override {
    const std::optional<engine::SlotOutcome> outcome = pending_->outcome();
    if (!outcome) return std::nullopt;
    return outcome->status == engine::SlotOutcome::Status::kDone ? json_response(success(*outcome)) : failure(*outcome);
  }

 private:
  [[nodiscard]] Json success(const engine::SlotOutcome& outcome) const {
    if (action_.kind == SlotVerb::kErase) return {{"id_slot", action_.slot_id}, {"n_erased", outcome.num_tokens}};
    const bool saves = action_.kind == SlotVerb::kSave;
    Json reply = {{"id_slot", action_.slot_id}, {"filename", action_.filename}};
    reply[saves ? "n_saved" : "n_restored"] = outcome.num_tokens;
    reply[saves ? "n_written" : "n_read"] = outcome.num_bytes;
    if (!saves) reply["n_recomputed"] = outcome.num_computed_tokens;
    reply["timings"][saves ? "save_ms" : "restore_ms"] = outcome.seconds * 1e3;
    return reply;
  }

  [[nodiscard]] http::Response failure(const engine::SlotOutcome& outcome) const {
    using enum engine::SlotOutcome::Status;
    const std::string deed = action_.kind == SlotVerb::kErase  ? "erase slot"
                             : action_.kind == SlotVerb::kSave ? "save slot to " + quote(action_.filename)
                                                               : "restore slot from " + quote(action_.filename);
    const int status = outcome.status == kRefused ? 400 : outcome.status == kCancelled ? 503 : 500;
    const std::string message = "Unable to " + deed + ": " + outcome.cause;
    if (outcome.retry_after_seconds > 0) return word_full_queue(path_, {message, outcome.retry_after_seconds});
    return word_error(path_, ApiError(status, message));
  }

  std::string_view path_;
  engine::SlotAction action_;
  std::unique_ptr<engine::PendingSlotAction> pending_;
};

}  // namespace

http::Reply get_slots(const Call& call) {
  const Service& service = call.service;
  if (!service.settings.lists_slots) throw ApiError(501, "The list of slots is off; start the server with --slots");
  const std::vector<engine::SlotStatus> slots = slots_of(service).list();
  if (!query_value(call.request.query, "fail_on_no_slot").empty()) {
    // Some requests run under no slot's name, and several may share one.
    const engine::EngineStats stats = service.engine.stats();
    if (stats.num_running + stats.num_queued >= std::ssize(slots)) throw ApiError(503, "no slot available");
  }
  Json list = Json::array();
  for (const engine::SlotStatus& status : slots) {
    Json slot = {{"id", list.size()},
                 {"n_ctx", service.model.context_tokens},
                 {"speculative", !service.model.draft_type.empty()},
                 {"is_processing", status.is_busy}};
    if (status.task || status.num_tokens > 0) slot["n_prompt_tokens"] = status.num_tokens;
    if (status.task) add_task(slot, *status.task, status.is_busy);
    list.push_back(std::move(slot));
  }
  return json_response(list);
}

http::Reply post_slot_action(const Call& call) {
  if (call.service.settings.slot_folder.empty()) {
    throw ApiError(501, "Actions on slots are off; start the server with --slot-save-path");
  }
  engine::SlotAction action{read_slot_verb(query_value(call.request.query, "action")), read_slot_id(call.request.path)};
  if (action.kind != SlotVerb::kErase) action.filename = read_slot_filename(call.body["filename"]);
  return std::make_unique<SlotReply>(call, std::move(action));
}

}  // namespace outrider::server::api
