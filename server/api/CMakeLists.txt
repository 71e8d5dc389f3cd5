find_package(nlohmann_json 3.11 REQUIRED)
find_package(OpenSSL REQUIRED)

outrider_library(outrider_api
  SOURCES adapters.cpp
          answer_format.cpp chat_completions.cpp completion.cpp conversation.cpp error.cpp field.cpp infill.cpp json.cpp
          line_cutter.cpp messages.cpp model_info.cpp native.cpp openai_format.cpp options.cpp prompts.cpp
          reply_parts.cpp responses.cpp responses_request.cpp routes.cpp run.cpp service.cpp template_traits.cpp
          long_json.cpp tally.cpp text_completions.cpp
          decisions.cpp label_scorer.cpp questions.cpp slots.cpp
          embeddings.cpp pooled_batch.cpp rerank.cpp
  PUBLIC outrider_chat outrider_config outrider_grammar outrider_http outrider_text nlohmann_json::nlohmann_json
  PRIVATE outrider_slot_file OpenSSL::Crypto spdlog::spdlog)
