# One folder serves as both LD_LIBRARY_PATH and OUTRIDER_MODULE_DIR: see tests/stand_in_gpu.py.
function(outrider_stand_in target source file_name)
  add_library(${target} MODULE ${source})
  target_link_libraries(${target} PRIVATE outrider_options ${ARGN})
  target_compile_options(${target} PRIVATE -O0)
  set_target_properties(${target} PROPERTIES
    PREFIX "" OUTPUT_NAME ${file_name} SUFFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/stand_in_gpu)
endfunction()

outrider_stand_in(stand_in_driver stand_in_driver.cpp libcuda.so.1)
add_custom_command(TARGET stand_in_driver POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E create_symlink libcuda.so.1 $<TARGET_FILE_DIR:stand_in_driver>/libnvidia-ml.so.1)
outrider_stand_in(stand_in_gpu stand_in_module.cpp liboutrider-cuda.so outrider_cpu outrider_cuda_interface ${CMAKE_DL_LIBS})
add_dependencies(stand_in_gpu stand_in_driver)

outrider_test(machine_test SOURCES pools_test.cpp probe_test.cpp watch_test.cpp LIBRARIES outrider_machine)
add_dependencies(machine_test stand_in_gpu)
set_tests_properties(machine_test PROPERTIES ENVIRONMENT
  "LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/tests/stand_in_gpu;OUTRIDER_MODULE_DIR=${PROJECT_BINARY_DIR}/tests/stand_in_gpu")
