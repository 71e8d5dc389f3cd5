# The digest leaves out comments and spacing, so only a change of code parts a module from a program.
file(GLOB shared_headers CONFIGURE_DEPENDS ../*.h module.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${shared_headers})
set(digest "")
foreach(header IN LISTS shared_headers)
  file(READ ${header} code)
  string(REGEX REPLACE "//[^\n]*|[ \r\n]+" "" code "${code}")
  string(SHA256 digest "${digest}${code}")
endforeach()
string(SUBSTRING ${digest} 0 16 digest)
configure_file(interface.cpp.in interface.cpp @ONLY)
add_library(outrider_cuda_interface OBJECT ${CMAKE_CURRENT_BINARY_DIR}/interface.cpp)
target_link_libraries(outrider_cuda_interface PRIVATE outrider_options)

outrider_library(outrider_cuda_loader
  SOURCES child.cpp faults.cpp loader.cpp modules.cpp nvml.cpp probe.cpp probe_child.cpp shared_library.cpp
  PRIVATE outrider_cuda_interface ${CMAKE_DL_LIBS})
