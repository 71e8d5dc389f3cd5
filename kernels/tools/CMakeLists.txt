outrider_kernel_library(outrider_tool_kernels
  SOURCES logit_rows.cpp quantize.cpp scale_search.cpp
  PUBLIC outrider_reference)
