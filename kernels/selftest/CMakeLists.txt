# The loops over test data are hot. The cases are mostly tables, which take longer to optimise than to run.
outrider_library(outrider_selftest
  SOURCES attention_cases.cpp data.cpp delta_net_cases.cpp expert_cases.cpp product_cases.cpp rig.cpp row_ops.cpp
          sampling_cases.cpp selftest.cpp sequence_ops.cpp subjects.cpp token_cases.cpp trial.cpp
  PUBLIC outrider_kernels)
target_compile_options(outrider_selftest PRIVATE -O1)
set_source_files_properties(data.cpp rig.cpp trial.cpp PROPERTIES COMPILE_OPTIONS -O3)
