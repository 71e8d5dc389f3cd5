// A module and a program share C++ types, so they work together only if they were built from the same headers.
#pragma once

// A digest of those headers. Each of the two has its own copy of this function.
extern "C" const char* outrider_cuda_interface();
