outrider_test(api_test SOURCES dialects_test.cpp long_replies_test.cpp LIBRARIES outrider_api)
