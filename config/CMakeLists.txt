find_package(nlohmann_json REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)

outrider_library(outrider_config
  SOURCES adapter_flags.cpp attention_flags.cpp
          chat_flags.cpp config_file.cpp draft_flags.cpp engine_flags.cpp expert_flags.cpp flag_set.cpp flag_value.cpp
          ignored_flags.cpp mentions.cpp named_templates.cpp placement_flags.cpp process_flags.cpp refused_flags.cpp
          sampling_flags.cpp server_flags.cpp slot_flags.cpp words.cpp
          embedding_flags.cpp
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::PCRE2)
target_compile_definitions(outrider_config PUBLIC OUTRIDER_VERSION="${PROJECT_VERSION}")
# It runs once, and its files share most of their templates, so this is the quickest way to compile it.
target_compile_options(outrider_config PRIVATE -O0)
set_target_properties(outrider_config PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
