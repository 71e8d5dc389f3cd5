if(OUTRIDER_CUDA STREQUAL AUTO)
  find_program(OUTRIDER_NVCC nvcc HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
  if(NOT OUTRIDER_NVCC)
    message(STATUS "No nvcc found: building for the CPU only")
    return()
  endif()
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${OUTRIDER_NVCC})
  endif()
elseif(NOT OUTRIDER_CUDA)
  return()
endif()

set(asked_of_cmake ${CMAKE_CUDA_ARCHITECTURES})
set(CMAKE_CUDA_ARCHITECTURES OFF) # CMake 3.25 cannot spell sm_90a, so it is a plain option below
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
if(CUDAToolkit_VERSION VERSION_LESS 12.5)
  if(NOT OUTRIDER_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "The CUDA module needs CUDA 12.5 or later, not ${CUDAToolkit_VERSION}")
  endif()
  message(WARNING "CUDA ${CUDAToolkit_VERSION} is older than 12.5: building for the CPU only")
  return()
endif()

if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION) # Debian 12's CMake does not know that nvcc has C++20
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

include(architectures.cmake)
set(code_options "")
foreach(name IN LISTS machine_code)
  list(APPEND code_options -gencode=arch=compute_${name},code=sm_${name})
endforeach()
foreach(name IN LISTS ptx)
  list(APPEND code_options -gencode=arch=compute_${name},code=compute_${name})
endforeach()
list(JOIN machine_code " " machine_code)
list(JOIN ptx " " ptx)
set_source_files_properties(backend.cpp PROPERTIES
  COMPILE_DEFINITIONS "OUTRIDER_MACHINE_CODE=\"${machine_code}\";OUTRIDER_PTX=\"${ptx}\"")

# One file for each tile height, so that they compile side by side.
foreach(TILE_ROWS 256 192 160 128 96 64 32 16 8)
  configure_file(product_kernel.cu.in product_kernel_${TILE_ROWS}.cu)
  list(APPEND product_kernels ${CMAKE_CURRENT_BINARY_DIR}/product_kernel_${TILE_ROWS}.cu)
endforeach()

add_library(outrider_cuda MODULE
  ${product_kernels} chain_kernel.cu adapters.cu attention.cu delta_decode.cu delta_prefill.cu drafting.cu encoder.cu
  experts.cu queue.cu repack.cu row_ops.cu sampler.cu step_copy.cu stream.cu
  attention_plan.cpp backend.cpp chain.cpp graph_cache.cpp packed_matrix.cpp product.cpp region.cpp runtime.cpp
  step_plan.cpp tuning.cpp)
target_link_libraries(outrider_cuda PRIVATE outrider_cuda_interface outrider_options CUDA::cudart_static Threads::Threads)
target_compile_options(outrider_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Wno-deprecated-gpu-targets;${code_options}>"
  "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${OUTRIDER_WERROR}>>:-Werror=all-warnings>")
set_target_properties(outrider_cuda PROPERTIES
  UNITY_BUILD OFF
  OUTPUT_NAME outrider-cuda
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
  CXX_VISIBILITY_PRESET hidden
  CUDA_VISIBILITY_PRESET hidden)
