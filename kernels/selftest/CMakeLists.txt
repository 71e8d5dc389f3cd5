# The loops over test data are hot. The cases are mostly tables, which take longer to optimise than to run.
outrider_library(outrider_selftest
  SOURCES adapter_cases.cpp
          attention_cases.cpp attention_layers.cpp cache_cases.cpp
          data.cpp delta_net_cases.cpp draft_cases.cpp expert_cases.cpp oracle.cpp pair_cases.cpp
          product_cases.cpp rig.cpp row_ops.cpp sampling_cases.cpp scripts.cpp selftest.cpp sequence_ops.cpp
          subjects.cpp token_cases.cpp trial.cpp verification_cases.cpp
          elementwise_cases.cpp encoder_cases.cpp layer_cases.cpp
  PUBLIC outrider_kernels)
target_compile_options(outrider_selftest PRIVATE -O1)
set_source_files_properties(data.cpp rig.cpp trial.cpp PROPERTIES COMPILE_OPTIONS -O3)
