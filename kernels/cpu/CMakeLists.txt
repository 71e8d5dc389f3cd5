outrider_kernel_library(outrider_cpu
  SOURCES attention.cpp cpu_backend.cpp delta_net.cpp experts.cpp packed_matrix.cpp products.cpp sampling.cpp
  PUBLIC outrider_reference)

# A compiler that fuses multiplies and adds where it likes would let a row's last bit depend on its place in a tile.
target_compile_options(outrider_cpu PRIVATE -O3 -ffp-contract=off)

function(outrider_vector_kernels name table)
  string(TOUPPER ${name} macro)
  add_library(outrider_cpu_${name} OBJECT vector_kernels.cpp)
  target_link_libraries(outrider_cpu_${name} PRIVATE outrider_options)
  target_compile_definitions(outrider_cpu_${name} PRIVATE OUTRIDER_ISA_${macro} OUTRIDER_KERNELS_NAME=${table})
  target_compile_options(outrider_cpu_${name} PRIVATE -O3 -ffp-contract=off ${ARGN})
  target_sources(outrider_cpu PRIVATE $<TARGET_OBJECTS:outrider_cpu_${name}>)
endfunction()

outrider_vector_kernels(portable kPortableKernels)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  outrider_vector_kernels(avx2 kAvx2Kernels -mavx2 -mfma -mf16c)
  outrider_vector_kernels(avx512 kAvx512Kernels -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  if(OUTRIDER_SANITIZE MATCHES address AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # GCC 12 does not keep a local's alignment of 64 on the stack that ASan uses to find uses after return.
    target_compile_options(outrider_cpu_avx512 PRIVATE --param=asan-use-after-return=0)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  outrider_vector_kernels(neon kNeonKernels -march=armv8.2-a+dotprod+fp16)
endif()
