outrider_kernel_library(outrider_host
  SOURCES cores.cpp drafting.cpp host_backend.cpp thread_pool.cpp
  PUBLIC Threads::Threads)
