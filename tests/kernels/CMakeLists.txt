outrider_test(kernels_test
  SOURCES dequantize_test.cpp drafting_test.cpp host_test.cpp quantize_test.cpp sampling_test.cpp selftest_test.cpp
          tuning_test.cpp ${PROJECT_SOURCE_DIR}/kernels/cuda/tuning.cpp
  LIBRARIES outrider_selftest outrider_tool_kernels)

# The linker keeps one copy of a weak function, so one compiled for AVX-512 could end up running on any processor.
if(TARGET outrider_cpu_avx512)
  add_test(NAME vector_kernels_share_no_code
    COMMAND ${CMAKE_NM} --defined-only --extern-only
            $<TARGET_OBJECTS:outrider_cpu_avx2> $<TARGET_OBJECTS:outrider_cpu_avx512>)
  set_tests_properties(vector_kernels_share_no_code PROPERTIES FAIL_REGULAR_EXPRESSION " [TW] ")
endif()

# For this file alone, since a path among the flags keeps clones from sharing compiled objects.
set_source_files_properties(dequantize_test.cpp PROPERTIES
  COMPILE_DEFINITIONS OUTRIDER_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
