#!/usr/bin/env bash
# Cross-builds the CUDA module for aarch64 into build-aarch64-cuda/, with an x86-64 CUDA 13 toolkit. Nothing is run.
# Usage: tests/full/aarch64_cuda.sh [CMAKE_OPTION...]. Needs g++-aarch64-linux-gnu, and pip for $PYTHON.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
build=$PWD/build-aarch64-cuda
toolkit=${CUDA_HOME:-/usr/local/cuda}
cross=$build/toolkit

# nvcc needs only the target's runtime library, which NVIDIA publishes as a Python wheel.
if [[ ! -e $cross/targets/sbsa-linux/lib ]]; then
  version=$("$toolkit/bin/nvcc" --version | sed -n 's/.*release \([0-9.]*\),.*/\1/p')
  rm -rf "$cross"
  "${PYTHON:-python3}" -m pip install --quiet --no-deps --only-binary :all: --platform manylinux2014_aarch64 \
    --target "$cross/runtime" "nvidia-cuda-runtime==$version.*"
  ln -s libcudart.so.13 "$cross/runtime/nvidia/cu13/lib/libcudart.so"
  cp -rL "$toolkit/bin" "$cross/" # nvcc looks for the rest beside its own file
  ln -s "$toolkit"/{include,nvvm} "$cross/"
  ln -s runtime/nvidia/cu13/lib "$cross/lib64"
  mkdir -p "$cross/targets/sbsa-linux"
  ln -s ../../include "$cross/targets/sbsa-linux/include"
  ln -s ../../lib64 "$cross/targets/sbsa-linux/lib"
fi

cmake -S . -B "$build" -G Ninja --log-level=WARNING --toolchain cmake/aarch64-linux-gnu.cmake -DOUTRIDER_WERROR=ON \
  -DOUTRIDER_KERNELS_ONLY=ON -DOUTRIDER_CUDA=ON -DCMAKE_CUDA_COMPILER="$cross/bin/nvcc" \
  -DOUTRIDER_CUDA_ARCHITECTURES=121 "$@"
cmake --build "$build" --target outrider_cuda --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"
aarch64-linux-gnu-readelf --file-header "$build/liboutrider-cuda.so" | grep AArch64
