outrider_library(outrider_quality
  SOURCES base_logits.cpp chunk_runner.cpp evaluation.cpp statistics.cpp
  PUBLIC outrider_engine outrider_tool_kernels)
