outrider_library(outrider_service
  SOURCES router.cpp
  PUBLIC outrider_api
  PRIVATE spdlog::spdlog)
