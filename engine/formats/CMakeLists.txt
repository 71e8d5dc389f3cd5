outrider_library(outrider_formats
  SOURCES gguf_header.cpp gguf_model.cpp indexed_model.cpp input_file.cpp metadata.cpp model_file.cpp printable.cpp)
