# What `cmake --install` and CPack lay out. The component "runtime" is the install; the tarball adds "libraries" to it,
# and the .deb adds "debian".
set(OUTRIDER_CUDA12_MODULE "" CACHE FILEPATH "The module of a CUDA 12 build of this source, to install beside this one's")

# The program looks in ../lib/outrider, so that name does not follow the platform's lib64 or lib/TRIPLET.
set(private_folder lib/outrider)
set(doc_folder share/doc/outrider)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME runtime)

set_target_properties(outrider PROPERTIES INSTALL_RPATH "$ORIGIN/../${private_folder}")
install(TARGETS outrider DESTINATION bin)

if(TARGET outrider_cuda)
  get_directory_property(cuda_major DIRECTORY kernels/cuda DEFINITION CUDAToolkit_VERSION_MAJOR)
  get_directory_property(cuda_tools DIRECTORY kernels/cuda DEFINITION CUDAToolkit_BIN_DIR)
  set(module_name liboutrider-cuda.so)
  if(cuda_major EQUAL 12)
    set(module_name liboutrider-cuda12.so)
  endif()
  install(FILES $<TARGET_FILE:outrider_cuda> DESTINATION ${private_folder} RENAME ${module_name})
  install(FILES ${cuda_tools}/../EULA.txt DESTINATION ${doc_folder}/licenses RENAME cuda-runtime OPTIONAL)
endif()
if(OUTRIDER_CUDA12_MODULE)
  install(FILES ${OUTRIDER_CUDA12_MODULE} DESTINATION ${private_folder} RENAME liboutrider-cuda12.so)
endif()

install(DIRECTORY systemd/ DESTINATION lib/systemd/system FILES_MATCHING PATTERN *.service PATTERN *.socket)
install(FILES config/example.conf systemd/outrider.env DESTINATION share/outrider)
install(DIRECTORY deploy/grafana deploy/kubernetes deploy/nginx deploy/prometheus DESTINATION share/outrider)
install(DIRECTORY docs DESTINATION ${doc_folder})
install(FILES LICENSE README.md DESTINATION ${doc_folder})

# Of the code that is compiled in from headers, or that the tarball holds, as the distribution words them.
foreach(package libfmt libpcre2 libspdlog libutf8proc nlohmann-json3 prometheus-cpp)
  install(FILES /usr/share/doc/${package}-dev/copyright DESTINATION ${doc_folder}/licenses RENAME ${package} OPTIONAL)
endforeach()

# The tarball holds the libraries whose versions differ between distributions. Those that every server has, and whose
# security updates it must get, stay the system's.
install(CODE "set(program \"$<TARGET_FILE:outrider>\")\nset(folder ${private_folder})" COMPONENT libraries EXCLUDE_FROM_ALL)
install(CODE [[
  file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${program} RESOLVED_DEPENDENCIES_VAR libraries
    PRE_EXCLUDE_REGEXES "^ld-" "^lib(c|m|mvec|dl|rt|pthread|gcc_s|stdc\\+\\+|curl|ssl|crypto|systemd|z)\\.so")
  file(INSTALL ${libraries} DESTINATION ${CMAKE_INSTALL_PREFIX}/${folder} FOLLOW_SYMLINK_CHAIN)
]] COMPONENT libraries EXCLUDE_FROM_ALL)

# It may come to hold a key, and systemd reads it as root.
install(FILES systemd/outrider.env DESTINATION /etc/outrider PERMISSIONS OWNER_READ OWNER_WRITE
  COMPONENT debian EXCLUDE_FROM_ALL)
install(FILES LICENSE DESTINATION ${doc_folder} RENAME copyright COMPONENT debian EXCLUDE_FROM_ALL)

set(CPACK_GENERATOR TGZ DEB)
set(CPACK_PROJECT_CONFIG_FILE ${CMAKE_CURRENT_LIST_DIR}/package_contents.cmake)
set(CPACK_OUTRIDER_BUILD_FOLDER ${PROJECT_BINARY_DIR})
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CHECKSUM SHA256)
set(CPACK_PACKAGE_FILE_NAME outrider-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_CONTACT "The Outrider project" CACHE STRING "The .deb's Maintainer field")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "inference server for NVIDIA hosts")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
  "Outrider serves GGUF and safetensors models through the routes of OpenAI,\nAnthropic and llama-server, on a GPU or the CPU.")

# A .deb depends on one distribution's libraries, so its version names that distribution.
cmake_host_system_information(RESULT distribution QUERY DISTRIB_ID DISTRIB_VERSION_ID)
string(REGEX REPLACE "[^a-z0-9.]" "" distribution "${distribution}")
set(CPACK_DEBIAN_PACKAGE_RELEASE 1~${distribution})
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS ca-certificates)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
foreach(file conffiles postinst prerm postrm)
  list(APPEND CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${PROJECT_SOURCE_DIR}/deploy/debian/${file})
endforeach()
include(CPack)
