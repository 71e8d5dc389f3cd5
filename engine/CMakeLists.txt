foreach(folder formats text grammar machine)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()

find_package(nlohmann_json REQUIRED)
find_package(spdlog REQUIRED)
outrider_library(outrider_engine
  SOURCES deployment.cpp engine.cpp forecast.cpp hardware.cpp loaded_model.cpp
          adapters/adapter_file.cpp adapters/adapter_set.cpp adapters/adapter_values.cpp adapters/peft_config.cpp
          adapters/peft_folder.cpp adapters/site_adapters.cpp
          encoder/bert.cpp encoder/pooler.cpp encoder/rank_head.cpp
          memory/buffer.cpp memory/fit.cpp memory/footprint.cpp memory/ledger.cpp memory/placement.cpp
          memory/plan.cpp memory/pool_storage.cpp
          models/blocks.cpp models/decoder.cpp models/description.cpp models/header_reader.cpp
          models/gemma4.cpp models/gpt_oss.cpp models/layer_runner.cpp models/llama.cpp
          models/qwen.cpp models/qwen35.cpp models/rope.cpp models/weights.cpp
  PUBLIC outrider_formats outrider_machine outrider_text outrider_kernels Threads::Threads
  PRIVATE nlohmann_json::nlohmann_json spdlog::spdlog)
add_subdirectory(quality)
add_subdirectory(quantize)
add_subdirectory(scheduler)
add_subdirectory(slots)
