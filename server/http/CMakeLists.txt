find_package(Boost 1.81 REQUIRED CONFIG)
find_package(OpenSSL REQUIRED)
outrider_library(outrider_http
  SOURCES connection.cpp event_loop.cpp exchange.cpp listener.cpp request_id.cpp request_parser.cpp server.cpp
          tls.cpp transport.cpp wire.cpp
  PRIVATE Boost::headers OpenSSL::SSL Threads::Threads)
