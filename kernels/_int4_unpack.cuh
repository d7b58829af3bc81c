// 4-bit weights, as quantize.py packs them, into the first operand of a tensor-core instruction.
//
// An H100's memory brings each SM 23 weights a cycle, and the SM converts only 16 integers to
// floats in that time. So none is converted: a mask and a multiply-add make floats of two weights.
#pragma once

#include <_hopper.cuh>

constexpr int GROUP = 128;       // weights that share a scale
constexpr int STEP = 2 * GROUP;  // along k: 128 bytes of a row
constexpr int EARLY_STEPS = 2;   // that L2 is asked for before the last kernel has ended

template <typename T>
constexpr float UNITS_IN_ONE = IS_BF16<T> ? 64 : 1;

template <typename T>
__device__ inline unsigned multiply_add(unsigned a, unsigned b, unsigned c) {  // of pairs
  if constexpr (IS_BF16<T>) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// The same field of two words, as a pair of floats from −8 to 7 units. Both ways are exact.
//   fp16  Under the exponent of 1024, the last bit counts 1. That gives 1024 + field.
//   bf16  Its 7 bits cannot hold a byte, but any integer below 256 reads as itself times 2⁻¹³³.
//         The largest power of two, 2¹²⁷, brings that to units of 2⁻⁶.
// A byte's high field stays where it is, and is multiplied by a 16th as much.
template <typename T>
__device__ inline unsigned two_weights(unsigned first, unsigned second, int field) {
  const bool high = field % 2;
  const unsigned bytes = __byte_perm(first, second, 0x4400 + 0x1111 * (field / 2));
  const unsigned mask = high ? 0x00f000f0 : 0x000f000f;
  if constexpr (IS_BF16<T>) {  // · 2¹²³ or 2¹²⁷, − 2⁻³
    return multiply_add<T>(bytes & mask, high ? 0x7d007d00 : 0x7f007f00, 0xbe00be00);
  } else {  // / 16 − 72, or · 1 − 1032
    unsigned pair;  // (bytes & mask) | 1024, in one instruction
    asm("lop3.b32 %0, %1, %2, 0x64006400, 0xea;" : "=r"(pair) : "r"(bytes), "r"(mask));
    return multiply_add<T>(pair, high ? 0x2c002c00 : 0x3c003c00, high ? 0xd480d480 : 0xe408e408);
  }
}

// Field j of a group's word i is weight 16j + i, so slice j of 16 along k is field j of every word.
// A thread has four words of each of two rows. They stand for columns 2t, 2t + 1, 2t + 8 and 2t + 9
// of the slice, where t is the thread's place among the four that share those rows.
template <typename T>
__device__ inline void unpack_slice(unsigned (&a)[4], const uint4 (&words)[2], int slice) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    a[row] = two_weights<T>(words[row].x, words[row].y, slice);
    a[row + 2] = two_weights<T>(words[row].z, words[row].w, slice);
  }
}

template <typename T>
__device__ inline float half_of(unsigned pair, int which) {
  return T{(unsigned short)(pair >> 16 * which)}.get();
}
