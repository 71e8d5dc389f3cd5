outrider_kernel_library(outrider_reference
  SOURCES attention.cpp attention_heads.cpp
          delta_net.cpp dequantize.cpp experts.cpp products.cpp reference_backend.cpp sampling.cpp
  PUBLIC outrider_host)
