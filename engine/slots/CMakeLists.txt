# Only its header is used, so the program does not need its library.
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

outrider_library(outrider_slot_file SOURCES digest.cpp folder.cpp slot_file.cpp)
target_include_directories(outrider_slot_file SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})

target_sources(outrider_engine PRIVATE actions.cpp keeper.cpp state_map.cpp storage.cpp)
target_link_libraries(outrider_engine PUBLIC outrider_slot_file)
