find_package(nlohmann_json REQUIRED)

outrider_library(outrider_formats
  SOURCES gguf_header.cpp gguf_model.cpp hf_config.cpp hf_tensors.cpp hf_tokenizer.cpp indexed_model.cpp
          input_file.cpp json_object.cpp metadata.cpp model_file.cpp printable.cpp safetensors.cpp
          hf_encoder.cpp hf_encoder_tokenizer.cpp
          output_file.cpp tensor_recipe.cpp
          hf_fields.cpp hf_gpt_oss.cpp hf_windowed.cpp
  PRIVATE outrider_reference nlohmann_json::nlohmann_json)
