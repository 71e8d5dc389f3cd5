outrider_test(config_test SOURCES flags_test.cpp placement_test.cpp sources_test.cpp LIBRARIES outrider_config)
target_compile_definitions(config_test PRIVATE OUTRIDER_EXAMPLE_CONFIG="${PROJECT_SOURCE_DIR}/config/example.conf")
