# With OUTRIDER_FUZZ these are libFuzzer programs. Without it they are built only by name, and replay the files given.
# They are kept out of compile_commands.json, and so cost the usual checks no time.
set(CMAKE_EXPORT_COMPILE_COMMANDS OFF)
find_package(nlohmann_json REQUIRED)
find_package(spdlog REQUIRED)

function(outrider_fuzzer name)
  add_executable(fuzz_${name} EXCLUDE_FROM_ALL ${name}.cpp)
  target_link_libraries(fuzz_${name} PRIVATE ${ARGN})
  if(OUTRIDER_FUZZ)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  else()
    target_link_libraries(fuzz_${name} PRIVATE outrider_replay)
  endif()
endfunction()

add_library(outrider_replay STATIC EXCLUDE_FROM_ALL replay.cpp)
target_link_libraries(outrider_replay PRIVATE outrider_options)

outrider_fuzzer(gguf outrider_engine)
outrider_fuzzer(safetensors outrider_engine)
outrider_fuzzer(slot_file outrider_slot_file)
outrider_fuzzer(tokenizers outrider_text)
outrider_fuzzer(jinja outrider_chat nlohmann_json::nlohmann_json)
outrider_fuzzer(tool_calls outrider_chat nlohmann_json::nlohmann_json)
outrider_fuzzer(grammars outrider_grammar)
outrider_fuzzer(http outrider_http)
outrider_fuzzer(requests outrider_service spdlog::spdlog)
outrider_fuzzer(settings outrider_service)
