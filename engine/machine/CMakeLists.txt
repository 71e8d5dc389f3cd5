find_package(spdlog REQUIRED)
outrider_library(outrider_machine
  SOURCES cgroup.cpp host_memory.cpp machine.cpp memory_watch.cpp pools.cpp shortage.cpp system_files.cpp
  PUBLIC outrider_cuda_loader Threads::Threads
  PRIVATE spdlog::spdlog)
