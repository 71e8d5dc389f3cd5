find_package(CURL 7.85 REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(nlohmann_json REQUIRED)

outrider_library(outrider_hub
  SOURCES download.cpp fetch_model.cpp http_get.cpp hub_settings.cpp listing.cpp progress.cpp repo_cache.cpp
          selection.cpp
  PRIVATE outrider_formats CURL::libcurl OpenSSL::Crypto nlohmann_json::nlohmann_json)
set_source_files_properties(http_get.cpp PROPERTIES COMPILE_DEFINITIONS OUTRIDER_VERSION="${PROJECT_VERSION}")
