find_package(PkgConfig REQUIRED)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)

outrider_library(outrider_quantize
  SOURCES gguf_writer.cpp mixes.cpp portable_keys.cpp quantize_model.cpp tensor_types.cpp
  PUBLIC outrider_formats
  PRIVATE outrider_text outrider_tool_kernels PkgConfig::PCRE2)
