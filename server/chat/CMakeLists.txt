find_package(nlohmann_json REQUIRED GLOBAL)

outrider_library(outrider_chat
  SOURCES argument_reader.cpp chat.cpp chat_template.cpp form.cpp history.cpp json_scanner.cpp named_templates.cpp
          prompt_writer.cpp reply_rules.cpp reply_splitter.cpp reply_writer.cpp syntax.cpp tools.cpp xml_reader.cpp
          jinja/evaluator.cpp jinja/expression_parser.cpp jinja/filters.cpp jinja/formatting.cpp
          jinja/globals.cpp jinja/interpreter.cpp jinja/lexer.cpp jinja/loop.cpp jinja/methods.cpp jinja/operators.cpp
          jinja/parser.cpp jinja/printing.cpp jinja/sequence_filters.cpp jinja/strings.cpp jinja/tests.cpp
          jinja/text.cpp jinja/value.cpp
  PUBLIC outrider_text nlohmann_json::nlohmann_json
  PRIVATE PkgConfig::UTF8PROC)
# Methods have the names of filters, and tokens have kinds as expressions do.
set_source_files_properties(jinja/lexer.cpp jinja/methods.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
