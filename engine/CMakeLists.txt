add_subdirectory(formats)
add_subdirectory(text)

find_package(spdlog REQUIRED)
outrider_library(outrider_engine
  SOURCES engine.cpp loaded_model.cpp
          cache/item_pool.cpp
          memory/buffer.cpp memory/ledger.cpp memory/plan.cpp
          models/blocks.cpp models/decoder.cpp models/description.cpp models/header_reader.cpp
          models/layer_runner.cpp models/llama.cpp
          models/qwen.cpp models/qwen35.cpp models/rope.cpp models/weights.cpp
          sampling/sampler.cpp
          scheduler/channel.cpp scheduler/job.cpp scheduler/rehearsal.cpp scheduler/scheduler.cpp
          scheduler/round_costs.cpp scheduler/rounds.cpp scheduler/step_loop.cpp
  PUBLIC outrider_formats outrider_text outrider_kernels Threads::Threads
  PRIVATE spdlog::spdlog)
