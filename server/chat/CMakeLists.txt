find_package(nlohmann_json REQUIRED GLOBAL)

set(chat_sources
  argument_reader.cpp chat.cpp chat_template.cpp form.cpp history.cpp json_scanner.cpp prompt_writer.cpp
  reasoning.cpp
  reply_rules.cpp reply_splitter.cpp reply_writer.cpp syntax.cpp tools.cpp xml_reader.cpp)
set(jinja_sources
  jinja/evaluator.cpp jinja/expression_parser.cpp jinja/filters.cpp jinja/formatting.cpp jinja/globals.cpp
  jinja/interpreter.cpp jinja/line_filling.cpp jinja/loop.cpp jinja/methods.cpp jinja/operators.cpp jinja/parser.cpp
  jinja/printing.cpp jinja/rare_filters.cpp jinja/sequence_filters.cpp jinja/strings.cpp jinja/tests.cpp jinja/text.cpp
  jinja/value.cpp)

outrider_library(outrider_chat
  SOURCES ${chat_sources} ${jinja_sources} jinja/lexer.cpp jinja/string_methods.cpp
  PUBLIC outrider_text nlohmann_json::nlohmann_json
  PRIVATE PkgConfig::UTF8PROC)

# The files are small and share their templates, so in groups they compile in a fraction of the time. Two stay apart:
# methods have the names of filters, and tokens have kinds as expressions do.
set_target_properties(outrider_chat PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${chat_sources} PROPERTIES UNITY_GROUP chat)
set_source_files_properties(${jinja_sources} PROPERTIES UNITY_GROUP jinja)
