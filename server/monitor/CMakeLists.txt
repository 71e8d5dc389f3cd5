# Its CMake package would demand the HTTP server and client that the rest of prometheus-cpp is built on.
find_package(PkgConfig REQUIRED)
pkg_check_modules(prometheus_core REQUIRED IMPORTED_TARGET GLOBAL prometheus-cpp-core)

# Part of the API's library, since the routes record into it and it has routes.
target_sources(outrider_api PRIVATE exposition.cpp metrics.cpp recorder.cpp routes.cpp)
target_link_libraries(outrider_api PRIVATE PkgConfig::prometheus_core)
set_source_files_properties(metrics.cpp TARGET_DIRECTORY outrider_api PROPERTIES COMPILE_DEFINITIONS
  "OUTRIDER_COMPILER=\"${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}\";OUTRIDER_PROCESSOR=\"${CMAKE_SYSTEM_PROCESSOR}\"")
