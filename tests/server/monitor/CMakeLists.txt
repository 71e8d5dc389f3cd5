outrider_test(monitor_test SOURCES metrics_test.cpp LIBRARIES outrider_api)
