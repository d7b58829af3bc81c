// C = A·B for square matrices, where each thread computes ROWS × COLS results in registers.
//
// For each k a thread loads ROWS + COLS elements and does ROWS · COLS multiply-adds. That is all
// there is: no shared memory and no tensor cores, so the tile's effect stands alone.

#include <_formats.cuh>

constexpr int BLOCK_EDGE = 16;

template <typename T, int ROWS, int COLS>
__global__ void tiled_kernel(const T* __restrict__ a, const T* __restrict__ b, T* __restrict__ c,
                             long long size) {
  // A thread's results lie BLOCK_EDGE apart, so that neighbouring threads read neighbours.
  int n = size, across = (n + BLOCK_EDGE * COLS - 1) / (BLOCK_EDGE * COLS);
  int row = blockIdx.x / across * BLOCK_EDGE * ROWS + threadIdx.x / BLOCK_EDGE;
  int col = blockIdx.x % across * BLOCK_EDGE * COLS + threadIdx.x % BLOCK_EDGE;

  // Past an edge it reads the last row or column again, which keeps the loop free of tests.
  const T *a_rows[ROWS], *b_cols[COLS];
#pragma unroll
  for (int i = 0; i < ROWS; ++i) a_rows[i] = a + min(row + i * BLOCK_EDGE, n - 1) * n;
#pragma unroll
  for (int j = 0; j < COLS; ++j) b_cols[j] = b + min(col + j * BLOCK_EDGE, n - 1);

  float sums[ROWS][COLS] = {};
#pragma unroll 4
  for (int k = 0; k < n; ++k) {
    float from_a[ROWS], from_b[COLS];
#pragma unroll
    for (int i = 0; i < ROWS; ++i) from_a[i] = a_rows[i][k].get();
#pragma unroll
    for (int j = 0; j < COLS; ++j) from_b[j] = b_cols[j][k * n].get();
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
#pragma unroll
      for (int j = 0; j < COLS; ++j) sums[i][j] += from_a[i] * from_b[j];
    }
  }

#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
#pragma unroll
    for (int j = 0; j < COLS; ++j) {
      int at_row = row + i * BLOCK_EDGE, at_col = col + j * BLOCK_EDGE;
      if (at_row < n && at_col < n) c[at_row * n + at_col].set(sums[i][j]);
    }
  }
}
