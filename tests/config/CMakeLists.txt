outrider_test(config_test SOURCES flags_test.cpp LIBRARIES outrider_config)
