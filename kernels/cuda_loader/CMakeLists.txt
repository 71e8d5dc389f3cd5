outrider_library(outrider_cuda_loader SOURCES loader.cpp PRIVATE ${CMAKE_DL_LIBS})
