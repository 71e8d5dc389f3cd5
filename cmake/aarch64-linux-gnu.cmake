# Cross-compiles for GB10, Orin and Thor with the package g++-aarch64-linux-gnu: cmake --toolchain THIS_FILE.
# The server needs arm64 copies of its libraries; with -DOUTRIDER_KERNELS_ONLY=ON nothing does.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_CUDA_HOST_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -L /usr/aarch64-linux-gnu)
list(APPEND CMAKE_SYSTEM_LIBRARY_PATH /usr/aarch64-linux-gnu/lib)
set(ENV{PKG_CONFIG_LIBDIR} /usr/lib/aarch64-linux-gnu/pkgconfig:/usr/share/pkgconfig)

# The host's own nvcc has no libraries for the target, so it is not looked for.
set(OUTRIDER_CUDA OFF CACHE STRING "Build the CUDA module")
