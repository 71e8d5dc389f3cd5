find_package(nlohmann_json 3.11 REQUIRED)

outrider_library(outrider_api
  SOURCES completion.cpp conversation.cpp error.cpp field.cpp json.cpp native.cpp openai.cpp options.cpp
          prompts.cpp reply_parts.cpp routes.cpp service.cpp
  PUBLIC outrider_chat outrider_config outrider_http outrider_text nlohmann_json::nlohmann_json
  PRIVATE spdlog::spdlog)
