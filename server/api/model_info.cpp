// The routes that describe the model.
#include "server/api/options.h"
#include "server/api/reply_parts.h"
#include "server/chat/chat.h"

namespace outrider::server::api {
namespace {

// Content parts and either form of arguments are converted for whatever template there is.
Json traits_json(const TemplateTraits& traits) {
  return {{"supports_string_content", true},
          {"supports_typed_content", true},
          {"supports_object_arguments", true},
          {"supports_tools", traits.shows_tools},
          {"supports_tool_calls", traits.shows_calls},
          {"supports_parallel_tool_calls", traits.shows_parallel_calls},
          {"supports_system_role", traits.shows_system_message},
          {"supports_preserve_reasoning", traits.shows_earlier_reasoning},
          {"supports_reasoning_effort", traits.shows_reasoning_effort}};
}

}  // namespace

http::Reply get_props(const Call& call) {
  const Service& service = call.service;
  const engine::ModelInfo& model = service.model;
  Json params = settings_json(default_options(service));
  params["chat_format"] = service.chat->syntax_name();
  Json props = {
      {"default_generation_settings", {{"params", std::move(params)}, {"n_ctx", model.context_tokens}}},
      {"total_slots", model.max_sequences},
      {"model_alias", service.model_id},
      {"model_path", service.model_path},
      {"model_ftype", model.file_type},
      {"modalities", {{"vision", false}, {"video", false}, {"audio", false}}},
      {"chat_template", service.chat->template_source()},
      {"chat_template_caps", traits_json(service.template_traits)},
      {"bos_token", service.spell(service.tokenizer.bos())},
      {"eos_token", service.spell(service.tokenizer.eos())},
      {"build_info", kBuildName},
      {"is_sleeping", false},
      {"endpoint_slots", service.settings.lists_slots},
      {"endpoint_props", false},
      {"endpoint_metrics", service.settings.metrics},
      {"ui", service.settings.web_page},
      {"device", model.device},
      {"n_layers", model.num_layers},
      {"n_gpu_layers", model.num_gpu_layers},
      {"n_cpu_moe", model.num_cpu_expert_layers},
      {"cpu_fallback_cause", model.cpu_fallback_cause.empty() ? Json() : Json(model.cpu_fallback_cause)},
      {"speculative", {{"type", model.draft_type.empty() ? "none" : model.draft_type}, {"n_max", model.max_drafts}}},
  };
  if (!model.tool_chat_template.empty() && service.settings.chat.template_source.empty()) {
    props["chat_template_tool_use"] = model.tool_chat_template;
  }
  return json_response(props);
}

http::Reply get_models(const Call& call) {
  const Service& service = call.service;
  const engine::ModelInfo& model = service.model;
  const Json text_only = Json::array({"text"});
  const Json entry = {{"id", service.model_id},
                      {"object", "model"},
                      {"created", service.start_unix_seconds},
                      {"owned_by", "outrider"},
                      {"aliases", service.settings.aliases},
                      {"architecture", {{"input_modalities", text_only}, {"output_modalities", text_only}}},
                      {"meta",
                       {{"n_ctx", model.context_tokens},
                        {"n_ctx_train", model.trained_context_tokens},
                        {"n_vocab", model.vocab_size},
                        {"n_embd", model.width},
                        {"n_params", model.num_parameters},
                        {"size", model.file_bytes}}}};
  const Json ollama_entry = {{"name", service.model_id},
                             {"model", service.model_id},
                             {"capabilities", Json::array({model.is_encoder ? "embedding" : "completion"})}};
  return json_response({{"object", "list"}, {"data", Json::array({entry})}, {"models", Json::array({ollama_entry})}});
}

}  // namespace outrider::server::api
