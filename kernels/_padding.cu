// Copies two matrices of 16-bit numbers into rows that start on cache lines, for TMA to read.
//
// A source row may start in the middle of a 32-bit word. So a thread loads the five words that
// hold its eight numbers, shifts them into place, and stores 16 bytes at once.

#include <_hopper.cuh>

constexpr int VECTORS = 2;               // for each thread, all loaded before one is stored
constexpr int PIECE = 32 * 8 * VECTORS;  // of a row, for each warp

__device__ void copy_piece(unsigned piece, const unsigned short* from, unsigned short* to,
                           unsigned cols, long long from_stride, long long to_stride) {
  unsigned across = (cols + PIECE - 1) / PIECE, row = piece / across;
  unsigned first = piece % across * PIECE + threadIdx.x % 32 * 8;
  from += row * from_stride, to += row * to_stride;
  unsigned odd = reinterpret_cast<unsigned long long>(from) / 2 % 2, words[VECTORS][5];
  const unsigned* source = reinterpret_cast<const unsigned*>(from - odd);
#pragma unroll
  for (int v = 0; v < VECTORS; ++v)
#pragma unroll
    for (int i = 0; i < 5; ++i) {
      unsigned col = first + 256 * v + 2 * i;
      words[v][i] = col < cols + odd ? source[col / 2] : 0;
    }
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    auto pair = [&](int i) { return __funnelshift_r(words[v][i], words[v][i + 1], 16 * odd); };
    if (unsigned col = first + 256 * v; col < to_stride)
      *reinterpret_cast<uint4*>(to + col) = {pair(0), pair(1), pair(2), pair(3)};
  }
}

__global__ void pad_kernel(const unsigned short* a, unsigned short* a_copy, long long a_pieces,
                           long long a_cols, long long a_stride, long long a_copy_stride,
                           const unsigned short* b, unsigned short* b_copy, long long b_pieces,
                           long long b_cols, long long b_stride, long long b_copy_stride) {
  long long piece = (blockIdx.x * (long long)blockDim.x + threadIdx.x) / 32;
  wait_for_previous_kernel();
  if (piece < a_pieces) copy_piece(piece, a, a_copy, a_cols, a_stride, a_copy_stride);
  else if ((piece -= a_pieces) < b_pieces)
    copy_piece(piece, b, b_copy, b_cols, b_stride, b_copy_stride);
}
