outrider_test(chat_test SOURCES chat_template_test.cpp jinja_test.cpp LIBRARIES outrider_chat)

# For tests/oracle/test_tokenizers.py and test_templates.py.
add_executable(text_driver text_driver.cpp)
target_link_libraries(text_driver PRIVATE outrider_chat)
target_compile_options(text_driver PRIVATE -O0)
set_target_properties(text_driver PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
