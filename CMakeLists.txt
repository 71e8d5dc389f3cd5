cmake_minimum_required(VERSION 3.25)
project(outrider VERSION 0.1.0 LANGUAGES CXX)

option(OUTRIDER_TESTS "Build the tests" ON)
option(OUTRIDER_KERNELS_ONLY "Build only kernels/ and its selftest, which need no library" OFF)
option(OUTRIDER_WERROR "Treat compiler warnings as errors" OFF)
option(OUTRIDER_FUZZ "Instrument everything for libFuzzer; needs clang" OFF)
set(OUTRIDER_CUDA AUTO CACHE STRING "Build the CUDA module: ON, OFF, or AUTO for when nvcc is found")
set(OUTRIDER_SANITIZE "" CACHE STRING "Sanitizers for host code, as -fsanitize takes them")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(cmake/targets.cmake)
find_package(Threads REQUIRED)

if(OUTRIDER_KERNELS_ONLY)
  add_subdirectory(kernels)
  add_executable(kernels-selftest tests/kernels/selftest_main.cpp)
  target_link_libraries(kernels-selftest PRIVATE outrider_selftest)
  return()
endif()

foreach(folder config kernels engine speculative server)
  add_subdirectory(${folder})
endforeach()

include(cmake/install.cmake)

if(OUTRIDER_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
