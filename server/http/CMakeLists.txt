find_package(Boost 1.81 REQUIRED CONFIG)
find_package(OpenSSL REQUIRED)
outrider_library(outrider_http
  SOURCES api_keys.cpp server.cpp wire.cpp
  PRIVATE Boost::headers OpenSSL::Crypto Threads::Threads)
