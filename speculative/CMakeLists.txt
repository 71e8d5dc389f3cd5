find_package(spdlog REQUIRED)
outrider_library(outrider_speculative
  SOURCES assistant_description.cpp assistant_drafter.cpp
          block_description.cpp block_drafter.cpp draft_reader.cpp drafters.cpp mtp_description.cpp mtp_drafter.cpp
          network_drafter.cpp ngram_drafter.cpp policy.cpp policy_acceptance.cpp policy_costs.cpp policy_setup.cpp
  PUBLIC outrider_engine
  PRIVATE spdlog::spdlog)
