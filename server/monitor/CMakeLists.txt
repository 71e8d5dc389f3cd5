# Its CMake package would demand the HTTP server and client that the rest of prometheus-cpp is built on.
find_package(PkgConfig REQUIRED)
pkg_check_modules(prometheus_core REQUIRED IMPORTED_TARGET GLOBAL prometheus-cpp-core)

# Part of the API's library, since the routes record into it and it has routes.
target_sources(outrider_api PRIVATE metrics.cpp recorder.cpp)
target_link_libraries(outrider_api PRIVATE PkgConfig::prometheus_core)
