outrider_library(grammar_rig SOURCES rig.cpp PUBLIC outrider_grammar)
target_compile_options(grammar_rig PRIVATE -O0)

outrider_test(grammar_test SOURCES gbnf_test.cpp pattern_test.cpp schema_test.cpp LIBRARIES grammar_rig)

# For test_schemas.py and tools/mask_cost.py.
add_executable(grammar_driver grammar_driver.cpp)
target_link_libraries(grammar_driver PRIVATE grammar_rig)
target_compile_options(grammar_driver PRIVATE -O0)
set_target_properties(grammar_driver PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
