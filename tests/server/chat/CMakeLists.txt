outrider_library(outrider_chat_rig SOURCES chat_rig.cpp PUBLIC outrider_chat)
target_compile_options(outrider_chat_rig PRIVATE -O0)

outrider_test(chat_test
  SOURCES chat_template_test.cpp chat_test.cpp jinja_test.cpp reply_parser_test.cpp reply_rules_test.cpp
  LIBRARIES outrider_chat_rig outrider_config outrider_grammar)

# For tests/oracle/test_tokenizers.py, test_templates.py and test_chats.py.
add_executable(text_driver text_driver.cpp)
target_link_libraries(text_driver PRIVATE outrider_chat_rig)
target_compile_options(text_driver PRIVATE -O0)
set_target_properties(text_driver PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
