# Its CMake package would demand the HTTP server and client that the rest of prometheus-cpp is built on.
find_package(PkgConfig REQUIRED)
pkg_check_modules(prometheus_core REQUIRED IMPORTED_TARGET GLOBAL prometheus-cpp-core)

set(page_files index.html api.js chat.js dom.js icon.svg main.js status.js style.css)
list(JOIN page_files "," page_names)
list(TRANSFORM page_files PREPEND page/)
add_custom_command(OUTPUT page_files.cpp DEPENDS embed_page.cmake ${page_files} VERBATIM
  COMMAND ${CMAKE_COMMAND} -DNAMES=${page_names} -DOUTPUT=page_files.cpp -P ${CMAKE_CURRENT_SOURCE_DIR}/embed_page.cmake)
outrider_library(outrider_page SOURCES page.cpp ${CMAKE_CURRENT_BINARY_DIR}/page_files.cpp)

# Part of the API's library, since the routes record into it and it has routes.
target_sources(outrider_api PRIVATE exposition.cpp metrics.cpp recorder.cpp routes.cpp status.cpp)
target_link_libraries(outrider_api PRIVATE outrider_page PkgConfig::prometheus_core)
set(build_labels OUTRIDER_COMPILER="${CMAKE_CXX_COMPILER_ID}-${CMAKE_CXX_COMPILER_VERSION}"
                 OUTRIDER_PROCESSOR="${CMAKE_SYSTEM_PROCESSOR}")
set_property(SOURCE metrics.cpp TARGET_DIRECTORY outrider_api PROPERTY COMPILE_DEFINITIONS ${build_labels})
