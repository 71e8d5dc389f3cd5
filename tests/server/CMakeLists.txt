outrider_test(server_test SOURCES http_server_test.cpp router_test.cpp LIBRARIES outrider_service)

add_library(failing_gpu MODULE failing_gpu_module.cpp)
target_link_libraries(failing_gpu PRIVATE outrider_reference)
set_target_properties(failing_gpu PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
