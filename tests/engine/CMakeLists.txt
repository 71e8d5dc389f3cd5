outrider_library(outrider_engine_fakes
  SOURCES fake_drafter.cpp fake_gpu.cpp fake_hardware.cpp scheduler_cases.cpp scheduler_rig.cpp toy_model.cpp
  PUBLIC outrider_engine)
target_compile_options(outrider_engine_fakes PRIVATE -O1)

outrider_test(engine_test
  SOURCES description_test.cpp engine_test.cpp mask_workers_test.cpp memory_test.cpp toy_adapter.cpp
          ${PROJECT_SOURCE_DIR}/server/cli/bench_limits.cpp
  LIBRARIES outrider_engine_fakes)

outrider_test(scheduler_test
  SOURCES scheduler_cache_test.cpp scheduler_constraint_test.cpp scheduler_governor_test.cpp scheduler_test.cpp
          slots_test.cpp
  LIBRARIES outrider_engine_fakes)
