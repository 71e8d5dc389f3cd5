find_package(OpenSSL REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(systemd REQUIRED IMPORTED_TARGET GLOBAL libsystemd)

outrider_library(outrider_service
  SOURCES api_keys.cpp cors.cpp front.cpp health.cpp log_line.cpp logging.cpp router.cpp signals.cpp supervisor.cpp
          systemd.cpp
  PUBLIC outrider_api
  PRIVATE OpenSSL::Crypto PkgConfig::systemd spdlog::spdlog)
