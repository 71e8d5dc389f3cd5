find_package(CLI11 REQUIRED GLOBAL)
outrider_library(outrider_config SOURCES flags.cpp PUBLIC CLI11::CLI11)
target_compile_definitions(outrider_config PUBLIC OUTRIDER_VERSION="${PROJECT_VERSION}")
target_compile_options(outrider_config PRIVATE -O0) # runs once, so not worth the time that optimising CLI11 takes
