outrider_library(outrider_draft_rig SOURCES draft_rig.cpp PUBLIC outrider_speculative)
target_compile_options(outrider_draft_rig PRIVATE -O0)

add_executable(draft_driver draft_driver.cpp)
target_link_libraries(draft_driver PRIVATE outrider_draft_rig)
target_compile_options(draft_driver PRIVATE -O0)
# Beside the CUDA module.
set_target_properties(draft_driver PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

outrider_test(drafters_test
  SOURCES assistant_test.cpp drafter_test.cpp loading_test.cpp ngram_test.cpp policy_setup_test.cpp toy_drafts.cpp
  LIBRARIES outrider_draft_rig outrider_engine_fakes)

outrider_test(policy_test SOURCES policy_test.cpp LIBRARIES outrider_speculative)
