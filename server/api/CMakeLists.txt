find_package(nlohmann_json 3.11 REQUIRED)
# Its CMake package would demand the HTTP server and client that the rest of prometheus-cpp is built on.
find_package(PkgConfig REQUIRED)
pkg_check_modules(prometheus_core REQUIRED IMPORTED_TARGET prometheus-cpp-core)

outrider_library(outrider_api
  SOURCES completion.cpp conversation.cpp error.cpp field.cpp json.cpp metrics.cpp native.cpp openai.cpp options.cpp
          prompts.cpp reply_parts.cpp router.cpp service.cpp
  PUBLIC outrider_chat outrider_config outrider_http outrider_text nlohmann_json::nlohmann_json
  PRIVATE PkgConfig::prometheus_core spdlog::spdlog)
