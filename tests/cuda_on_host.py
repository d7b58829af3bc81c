"""The CUDA C++ kernels, built by g++ and run one thread after another.

A block's threads run from last to first, so thread 0 comes after whatever the others do before a
barrier. That is all that these kernels ask of one.
"""

import ctypes
import subprocess
from pathlib import Path

KERNELS = Path(__file__).parents[1] / "kernels"
FORMATS = """
struct fp32 { float bits; float get() const { return bits; } void set(float x) { bits = x; } };
"""
PRELUDE = """
#include <algorithm>
#include <cstring>
using std::min;
#define __global__
#define __device__
#define __noinline__
#define __shared__ static
struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;
struct float4 { float x, y, z, w; };
template <typename T> T __ldcg(const T* at) { return *at; }
template <typename T> T __ldca(const T* at) { return *at; }
void __syncthreads() {}
long long clock64() { static long long now; return now += 1 << 20; }

template <typename T> T next(const long long*& words) {
  T value;
  std::memcpy(&value, words++, sizeof value);
  return value;
}
template <typename... T> struct Call {
  Call(void (*kernel)(T...), T... arguments) { kernel(arguments...); }
};
template <typename... T> void call(void (*kernel)(T...), const long long* words) {
  Call<T...>{kernel, next<T>(words)...};  // braces evaluate from left to right
}
"""
LAUNCHER = """
extern "C" void launch(unsigned blocks, unsigned threads, const long long* words) {
  gridDim.x = blocks, blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
    for (threadIdx.x = threads; threadIdx.x--;) call(&KERNEL, words);
}
"""


class OnHost:
    """Stands in for `_nvrtc.launch`."""

    def __init__(self, folder):
        self._folder, self._built = folder, {}
        (folder / "_formats.cuh").write_text(FORMATS)

    def _library(self, file, name):
        if name not in self._built:
            source = PRELUDE + (KERNELS / file).read_text() + LAUNCHER.replace("KERNEL", name)
            path = self._folder / f"{len(self._built)}.so"
            options = ["-std=c++17", "-O1", "-shared", "-fPIC", "-I", self._folder, "-o", path]
            subprocess.run(["g++", *options, "-x", "c++", "-"], input=source.encode(), check=True)
            self._built[name] = ctypes.CDLL(str(path))
        return self._built[name]

    def __call__(self, file, name, blocks, threads, *arguments):
        words = [each if isinstance(each, int) else each.data_ptr() for each in arguments]
        self._library(file, name).launch(blocks, threads, (ctypes.c_int64 * len(words))(*words))
