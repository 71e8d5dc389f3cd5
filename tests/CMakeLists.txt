find_package(Catch2 REQUIRED)
if(Catch2_VERSION VERSION_LESS 3)
  outrider_library(outrider_test_main SOURCES catch_main.cpp PUBLIC Catch2::Catch2)
  target_compile_options(outrider_test_main PRIVATE -O0)
else()
  add_library(outrider_test_main INTERFACE)
  target_link_libraries(outrider_test_main INTERFACE outrider_options Catch2::Catch2WithMain)
endif()

# outrider_test(name SOURCES a_test.cpp ... LIBRARIES targets...)
function(outrider_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE outrider_test_main ${ARG_LIBRARIES})
  target_compile_options(${name} PRIVATE -O0) # optimising assertions takes longer than running them
  add_test(NAME ${name} COMMAND ${name})
endfunction()

foreach(folder config kernels engine engine/formats engine/grammar engine/machine engine/memory engine/text speculative
               server server/api server/chat server/hub server/monitor fuzz)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()
