find_package(CURL 7.85 REQUIRED)
find_package(spdlog REQUIRED)

foreach(folder chat hub http api monitor service)
  add_subdirectory(${folder})
endforeach()

add_executable(outrider
  cli/bench.cpp cli/bench_limits.cpp cli/bench_report.cpp cli/bench_run.cpp cli/fetch.cpp cli/main.cpp
  cli/inspect.cpp cli/inspect_json.cpp cli/inspect_measure.cpp cli/inspect_point.cpp
  cli/model_source.cpp cli/selftest.cpp cli/serve.cpp
  cli/chat.cpp cli/chat_history.cpp cli/chat_local.cpp cli/chat_remote.cpp cli/chat_terminal.cpp
  cli/perplexity.cpp cli/perplexity_flags.cpp cli/perplexity_report.cpp cli/quantize.cpp)
target_link_libraries(outrider PRIVATE
  outrider_config outrider_engine outrider_hub outrider_selftest outrider_service outrider_speculative spdlog::spdlog
  outrider_quality outrider_quantize CURL::libcurl)
set_target_properties(outrider PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
