# cmake -DNAMES=a,b -DOUTPUT=page_files.cpp -P embed_page.cmake: writes the source that holds those files of page/.
set(type.css text/css)
set(type.html text/html)
set(type.js text/javascript)
set(type.svg image/svg+xml)

string(REPLACE "," ";" names "${NAMES}")
set(files "")
foreach(name IN LISTS names)
  cmake_path(GET name EXTENSION extension)
  if(NOT DEFINED type${extension})
    message(FATAL_ERROR "page/${name} has no known content type")
  endif()
  set(path /page/${name})
  if(name STREQUAL "index.html")
    set(path /)
  endif()
  file(READ ${CMAKE_CURRENT_LIST_DIR}/page/${name} digits HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" escaped "${digits}")
  string(APPEND files "      {\"${path}\", \"${type${extension}}; charset=utf-8\", \"${escaped}\"},\n")
endforeach()

file(WRITE ${OUTPUT} "// Written by server/monitor/embed_page.cmake.
#include \"server/monitor/page.h\"

std::span<const outrider::server::monitor::PageFile> outrider::server::monitor::page_files() {
  static constexpr PageFile kFiles[] = {
${files}  };
  return kFiles;
}
")
