// C[m, n] = A[m, k] · B[k, n], with one thread for each result: the first step of the ladder.
//
// Every multiply-add loads both of its operands, 2·m·n·k loads in all. Caches serve most of them,
// but an SM issues loads far more slowly than its tensor cores could use them.

#include <_formats.cuh>

constexpr int BLOCK_EDGE = 16;

template <typename T>
__global__ void untiled_kernel(const T* __restrict__ a, const T* __restrict__ b, T* __restrict__ c,
                               long long m, long long n, long long k) {
  long long across = (n + BLOCK_EDGE - 1) / BLOCK_EDGE;
  long long row = blockIdx.x / across * BLOCK_EDGE + threadIdx.x / BLOCK_EDGE;
  long long col = blockIdx.x % across * BLOCK_EDGE + threadIdx.x % BLOCK_EDGE;
  if (row >= m || col >= n) return;

  float sum = 0;
#pragma unroll 4
  for (int i = 0; i < int(k); ++i) sum += a[row * k + i].get() * b[i * n + col].get();
  c[row * n + col].set(sum);
}
