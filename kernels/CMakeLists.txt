# Host kernels are optimised in every build type, since no test could wait for them otherwise.
function(outrider_kernel_library name)
  outrider_library(${name} ${ARGN})
  target_compile_options(${name} PRIVATE -O3)
endfunction()

foreach(folder host reference cpu cuda_loader cuda selftest tools)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()

# Everything that kernels/backends.h declares.
add_library(outrider_kernels INTERFACE)
foreach(library outrider_reference outrider_cpu outrider_cuda_loader)
  if(TARGET ${library})
    target_link_libraries(outrider_kernels INTERFACE ${library})
  endif()
endforeach()
