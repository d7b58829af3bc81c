// Copies two matrices of 16-bit numbers into rows that start on cache lines, for TMA to read.
//
// A source row may start anywhere within 16 bytes. So a thread loads the two aligned vectors that
// hold its eight numbers, shifts them into place, and stores one vector.

#include <_hopper.cuh>

constexpr int VECTORS = 2;               // for each thread, all loaded before one is stored
constexpr int PIECE = 32 * 8 * VECTORS;  // of a row, for each warp
constexpr int EARLY_BLOCKS = 1024;       // about one wave, which starts under the kernel before

__device__ void copy_piece(unsigned piece, unsigned pieces, const unsigned short* from,
                           unsigned short* to, unsigned cols, long long from_stride,
                           long long to_stride) {
  unsigned across = (cols + PIECE - 1) / PIECE, row = piece / across;
  unsigned first = piece % across * PIECE + threadIdx.x % 32 * 8;
  const unsigned short* end = from + (pieces / across - 1) * from_stride + cols;
  from += row * from_stride, to += row * to_stride;
  unsigned skipped = reinterpret_cast<unsigned long long>(from) / 2 % 8;
#pragma unroll
  for (int v = 0; v < VECTORS; ++v)
    if (unsigned col = first + 256 * v; blockIdx.x < EARLY_BLOCKS && col < cols && col % 32 == 0)
      prefetch_to_l2(from + col);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (from + first + PIECE > end) {  // a vector could reach past the matrix, and so past its memory
    unsigned short numbers[8 * VECTORS];
    auto col = [&](int i) { return first + i / 8 * 256 + i % 8; };
#pragma unroll
    for (int i = 0; i < 8 * VECTORS; ++i) numbers[i] = col(i) < cols ? from[col(i)] : 0;
#pragma unroll
    for (int i = 0; i < 8 * VECTORS; ++i)
      if (col(i) < cols) to[col(i)] = numbers[i];
    return;
  }
  const uint4* source = reinterpret_cast<const uint4*>(from - skipped);
  uint4 loaded[VECTORS][2] = {};
#pragma unroll
  for (int v = 0; v < VECTORS; ++v)
#pragma unroll
    for (int i = 0; i < 2; ++i)
      if (unsigned col = first + 256 * v + 8 * i; col < cols + skipped)
        loaded[v][i] = source[col / 8];
#pragma unroll
  for (int v = 0; v < VECTORS; ++v)
    if (unsigned col = first + 256 * v; col < to_stride)
      *reinterpret_cast<uint4*>(to + col) = shifted(loaded[v][0], loaded[v][1], skipped);
}

__global__ void pad_kernel(const unsigned short* a, unsigned short* a_copy, long long a_pieces,
                           long long a_cols, long long a_stride, long long a_copy_stride,
                           const unsigned short* b, unsigned short* b_copy, long long b_pieces,
                           long long b_cols, long long b_stride, long long b_copy_stride) {
  long long piece = (blockIdx.x * (long long)blockDim.x + threadIdx.x) / 32;
  if (piece < a_pieces) copy_piece(piece, a_pieces, a, a_copy, a_cols, a_stride, a_copy_stride);
  else if ((piece -= a_pieces) < b_pieces)
    copy_piece(piece, b_pieces, b, b_copy, b_cols, b_stride, b_copy_stride);
}
