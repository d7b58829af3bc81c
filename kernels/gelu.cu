// Fused tanh GeLU in CUDA C++. gelu.py has the formula, and gelu_cuda.py compiles this file.
//
// Triton is told about a block and works out what each thread does. Here that is written by hand:
// each thread moves 16 bytes with one load and one store.

#include <_formats.cuh>

__device__ float gelu(float x) {
  // (1 + tanh(u)) / 2 is sigmoid(2u): one exponential.
  float u = 0.7978845608028654f * x * (1.0f + 0.044715f * x * x);
  return __fdividef(x, 1.0f + __expf(-2.0f * u));
}

template <typename T>
__global__ void gelu_kernel(const T* __restrict__ x, T* __restrict__ y, long long count) {
  constexpr int WIDTH = 16 / sizeof(T);
  long long first = (blockIdx.x * (long long)blockDim.x + threadIdx.x) * WIDTH;
  if (first + WIDTH <= count) {
    union { uint4 whole; T items[WIDTH]; } chunk;
    chunk.whole = *reinterpret_cast<const uint4*>(x + first);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) chunk.items[i].set(gelu(chunk.items[i].get()));
    *reinterpret_cast<uint4*>(y + first) = chunk.whole;
  } else {
    for (long long i = first; i < count; ++i) y[i].set(gelu(x[i].get()));  // the ragged end
  }
}
