find_package(OpenSSL REQUIRED COMPONENTS Crypto)

outrider_test(hub_test SOURCES hub_test.cpp mock_hub.cpp LIBRARIES outrider_hub OpenSSL::Crypto Threads::Threads)
