outrider_kernel_library(outrider_host
  SOURCES adapters.cpp cores.cpp drafting.cpp encoder.cpp host_backend.cpp row_ops.cpp thread_pool.cpp
  PUBLIC Threads::Threads)
