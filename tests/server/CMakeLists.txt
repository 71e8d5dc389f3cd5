outrider_test(server_test SOURCES http_server_test.cpp router_test.cpp LIBRARIES outrider_api)
