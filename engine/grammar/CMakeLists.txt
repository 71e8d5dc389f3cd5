find_package(nlohmann_json REQUIRED)

outrider_library(outrider_grammar
  SOURCES automaton.cpp char_set.cpp compiler.cpp formats.cpp gbnf.cpp gbnf_scanner.cpp json_tree.cpp mask_search.cpp
          network.cpp network_builder.cpp notation.cpp numbers.cpp pattern_constraint.cpp pattern_network.cpp
          reasoning_budget.cpp recognizer.cpp regex.cpp regex_parser.cpp schema.cpp schema_choices.cpp
          schema_keywords.cpp schema_objects.cpp schema_reader.cpp schema_scalars.cpp schema_shape.cpp text_rules.cpp
          token_tables.cpp
  PUBLIC outrider_text
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::UTF8PROC)
# The files are small and share their templates, so together they compile in a fraction of the time.
set_target_properties(outrider_grammar PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
