outrider_library(outrider_cuda_loader
  SOURCES child.cpp faults.cpp loader.cpp modules.cpp nvml.cpp probe.cpp probe_child.cpp shared_library.cpp
  PRIVATE ${CMAKE_DL_LIBS})
