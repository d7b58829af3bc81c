// Hopper's warpgroup matrix multiply-accumulate: D[64, N] += A[64, 16] · B[16, N], in fp32.
//
// Four warps issue it together, and it runs while they go on. Thread t of warp w holds, of each
// block j of 8 columns, d[4j] and d[4j + 1] at row 16w + t / 4 and columns 8j + 2 (t % 4) and the
// next, and d[4j + 2] and d[4j + 3] eight rows below.
#pragma once

#include <_formats.cuh>

// Which dimension of an operand is contiguous in shared memory.
enum Major { K_MAJOR, MN_MAJOR };

// An operand in shared memory, as TMA leaves it: rows of SWIZZLE bytes, in a box that starts on a
// multiple of 1024 bytes. Adding bytes / 16 to a descriptor moves it.
//   K_MAJOR   A row runs along k. The next 16 of k are 32 bytes on.
//   MN_MAJOR  A row runs along m or n. The next 16 of k are 16 rows on, and an operand that is
//             wider than a row goes on in another box, `box_bytes` on.
template <int SWIZZLE = 128>
__device__ inline unsigned long long descriptor(unsigned address, unsigned box_bytes = 16) {
  constexpr unsigned long long mode = SWIZZLE == 128 ? 1 : SWIZZLE == 64 ? 2 : 3;
  constexpr unsigned long long eight_rows = 8 * SWIZZLE / 16;
  return mode << 62 | eight_rows << 32 | (box_bytes / 16) << 16 | (address & 0x3ffff) / 16;
}

// Before the first wgmma, and after other instructions have written its registers.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int PENDING>  // committed groups that may still run
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of these registers across a wgmma_fence or a wgmma_wait.
template <int COUNT>
__device__ inline void pin(float (&x)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(x[i])::"memory");
}
template <int COUNT>
__device__ inline void pin(unsigned (&x)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(x[i])::"memory");
}

template <typename T> constexpr bool IS_BF16 = false;
template <> constexpr bool IS_BF16<bf16> = true;

// wgmma<T, A_MAJOR, B_MAJOR>(d, a, b, add) takes two descriptors, and wgmma<T, B_MAJOR>(d, a, b,
// add) takes A from four registers, laid out as two blocks of D. Without `add`, D is overwritten.
// The length of d gives N. PTX names each register, so the macros write out one pair for each N.
#define SUM_NAME(i) ", %" #i
#define SUM_OPERAND(i) , "+f"(d[i])
#define WGMMA_ASM(N, TYPE, ADD, TAIL, ...)                                                  \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #ADD ", 0;\n"                         \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE              \
               " {%0" SUMS_##N(SUM_NAME) "}, " TAIL "; }"                                   \
               : "+f"(d[0]) SUMS_##N(SUM_OPERAND) : "r"(int(add)), __VA_ARGS__)
#define WGMMA_TYPED(N, ...)                                                                 \
  if constexpr (IS_BF16<T>) WGMMA_ASM(N, "bf16", __VA_ARGS__);                              \
  else WGMMA_ASM(N, "f16", __VA_ARGS__)
#define WGMMA(N, P0, P1, P2, P3, P4, P5, P6) /* the numbers of the operands after D's */    \
  template <typename T, Major A, Major B>                                                   \
  __device__ inline void wgmma(float (&d)[N / 2], unsigned long long a,                     \
                               unsigned long long b, bool add) {                            \
    WGMMA_TYPED(N, P0, "%" #P1 ", %" #P2 ", add, 1, 1, %" #P3 ", %" #P4,                    \
                "l"(a), "l"(b), "n"(int(A)), "n"(int(B)));                                  \
  }                                                                                         \
  template <typename T, Major B>                                                            \
  __device__ inline void wgmma(float (&d)[N / 2], const unsigned* a, unsigned long long b,  \
                               bool add) {                                                  \
    WGMMA_TYPED(N, P0, "{%" #P1 ", %" #P2 ", %" #P3 ", %" #P4 "}, %" #P5 ", add, 1, 1, %" #P6, \
                "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(B)));           \
  }

#define SUMS_8(F) F(1) F(2) F(3)
#define SUMS_16(F) SUMS_8(F) F(4) F(5) F(6) F(7)
#define SUMS_24(F) SUMS_16(F) F(8) F(9) F(10) F(11)
#define SUMS_32(F) SUMS_24(F) F(12) F(13) F(14) F(15)
#define SUMS_40(F) SUMS_32(F) F(16) F(17) F(18) F(19)
#define SUMS_48(F) SUMS_40(F) F(20) F(21) F(22) F(23)
#define SUMS_56(F) SUMS_48(F) F(24) F(25) F(26) F(27)
#define SUMS_64(F) SUMS_56(F) F(28) F(29) F(30) F(31)
#define SUMS_72(F) SUMS_64(F) F(32) F(33) F(34) F(35)
#define SUMS_80(F) SUMS_72(F) F(36) F(37) F(38) F(39)
#define SUMS_88(F) SUMS_80(F) F(40) F(41) F(42) F(43)
#define SUMS_96(F) SUMS_88(F) F(44) F(45) F(46) F(47)
#define SUMS_104(F) SUMS_96(F) F(48) F(49) F(50) F(51)
#define SUMS_112(F) SUMS_104(F) F(52) F(53) F(54) F(55)
#define SUMS_120(F) SUMS_112(F) F(56) F(57) F(58) F(59)
#define SUMS_128(F) SUMS_120(F) F(60) F(61) F(62) F(63)
#define SUMS_136(F) SUMS_128(F) F(64) F(65) F(66) F(67)
#define SUMS_144(F) SUMS_136(F) F(68) F(69) F(70) F(71)
#define SUMS_152(F) SUMS_144(F) F(72) F(73) F(74) F(75)
#define SUMS_160(F) SUMS_152(F) F(76) F(77) F(78) F(79)
#define SUMS_168(F) SUMS_160(F) F(80) F(81) F(82) F(83)
#define SUMS_176(F) SUMS_168(F) F(84) F(85) F(86) F(87)
#define SUMS_184(F) SUMS_176(F) F(88) F(89) F(90) F(91)
#define SUMS_192(F) SUMS_184(F) F(92) F(93) F(94) F(95)
#define SUMS_200(F) SUMS_192(F) F(96) F(97) F(98) F(99)
#define SUMS_208(F) SUMS_200(F) F(100) F(101) F(102) F(103)
#define SUMS_216(F) SUMS_208(F) F(104) F(105) F(106) F(107)
#define SUMS_224(F) SUMS_216(F) F(108) F(109) F(110) F(111)
#define SUMS_232(F) SUMS_224(F) F(112) F(113) F(114) F(115)
#define SUMS_240(F) SUMS_232(F) F(116) F(117) F(118) F(119)
#define SUMS_248(F) SUMS_240(F) F(120) F(121) F(122) F(123)
#define SUMS_256(F) SUMS_248(F) F(124) F(125) F(126) F(127)

WGMMA(8, 4, 5, 6, 7, 8, 9, 10) WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
WGMMA(24, 12, 13, 14, 15, 16, 17, 18) WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
WGMMA(40, 20, 21, 22, 23, 24, 25, 26) WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
WGMMA(56, 28, 29, 30, 31, 32, 33, 34) WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
WGMMA(72, 36, 37, 38, 39, 40, 41, 42) WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
WGMMA(88, 44, 45, 46, 47, 48, 49, 50) WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
WGMMA(104, 52, 53, 54, 55, 56, 57, 58) WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
WGMMA(120, 60, 61, 62, 63, 64, 65, 66) WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
WGMMA(136, 68, 69, 70, 71, 72, 73, 74) WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
WGMMA(152, 76, 77, 78, 79, 80, 81, 82) WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
WGMMA(168, 84, 85, 86, 87, 88, 89, 90) WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
WGMMA(184, 92, 93, 94, 95, 96, 97, 98) WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
WGMMA(200, 100, 101, 102, 103, 104, 105, 106) WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
WGMMA(216, 108, 109, 110, 111, 112, 113, 114) WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
WGMMA(232, 116, 117, 118, 119, 120, 121, 122) WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
WGMMA(248, 124, 125, 126, 127, 128, 129, 130) WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
