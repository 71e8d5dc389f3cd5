# What every host target shares: includes from the root, warnings and sanitizers.
add_library(outrider_options INTERFACE)
target_include_directories(outrider_options INTERFACE ${PROJECT_SOURCE_DIR})
target_compile_options(outrider_options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${OUTRIDER_WERROR}>>:-Werror>")
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  # Its compilers make char unsigned, and fuse a multiply and an add wherever they like, after which a row's last bit
  # would depend on its place in a loop. These give the arithmetic that the tests run with on x86-64.
  target_compile_options(outrider_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-fsigned-char;-ffp-contract=off>")
endif()
if(OUTRIDER_SANITIZE)
  target_compile_options(outrider_options INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${OUTRIDER_SANITIZE};-fno-sanitize-recover=all;-fno-omit-frame-pointer>")
  target_link_options(outrider_options INTERFACE -fsanitize=${OUTRIDER_SANITIZE})
endif()

if(OUTRIDER_FUZZ)
  if(NOT CMAKE_CXX_COMPILER_ID MATCHES Clang)
    message(FATAL_ERROR "OUTRIDER_FUZZ needs clang; tests/fuzz/run sets up such a build")
  endif()
  target_compile_options(outrider_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=fuzzer-no-link>")
endif()

# outrider_library(name SOURCES a.cpp ... [PUBLIC targets...] [PRIVATE targets...])
function(outrider_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  add_library(${name} STATIC ${ARG_SOURCES})
  target_link_libraries(${name} PUBLIC outrider_options ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
endfunction()
