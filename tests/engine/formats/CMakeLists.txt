find_package(nlohmann_json REQUIRED)

outrider_test(formats_test SOURCES gguf_test.cpp hf_folder_test.cpp LIBRARIES outrider_formats nlohmann_json::nlohmann_json)
