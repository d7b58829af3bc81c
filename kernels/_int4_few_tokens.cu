// The int4 linear layer for up to four tokens: yᵀ = W · xᵀ, with 16 rows or more, and k a
// multiple of 128.
//
// Its time is the time to read the weights, once unpacking keeps up. They go from DRAM straight to
// registers, and on into mma.sync. Nothing is pipelined: with 32 warps on an SM, one warp's wait is
// another's turn. A block takes only 16 rows, so that the blocks divide evenly among the SMs, and
// its warps share the sum along k.

#include <_int4_unpack.cuh>

constexpr unsigned ROWS = 16, TOKENS = 4, MOST_WARPS = 32;

template <typename T>  // D[16, 8] += A[16, 16] · B[16, 8]
__device__ inline void mma(float (&d)[4], const unsigned (&a)[4], uint2 b) {
#define MMA(TYPE)                                                                              \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32"                            \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                       \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                         \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y))
  if constexpr (IS_BF16<T>) MMA("bf16");
  else MMA("f16");
}

// The weights are read once, so they leave L1 to the activations.
__device__ inline uint4 load_past_l1(const uint4* from) {
  uint4 x;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "l"(from));
  return x;
}

// A thread's share of a step, which is two groups.
//
// Thread t of quad q loads words 4t to 4t + 3 of rows q and q + 8, and the activations that match
// them, since the order within a slice does not matter to the sum. B has 8 columns for 4 tokens, so
// column 2 · token holds an even slice and the next column the odd one after it, from one load.
template <typename T>
struct Step {
  uint4 words[2][2];
  uint2 x[2][4];
  unsigned scales[2];  // of group t % 2: the quad shares them out

  __device__ void add_to(float (&acc)[2]) const {  // of token t, in the two rows
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      float sums[2][4] = {};  // of the even slices, and of the odd ones
#pragma unroll
      for (int slice = 0; slice < 8; ++slice) {
        unsigned a[4];
        unpack_slice<T>(a, words[group], slice);
        mma<T>(sums[slice % 2], a, x[group][slice / 2]);
      }
      const unsigned scale = __shfl_sync(~0u, __byte_perm(scales[0], scales[1], 0x5410), group, 4);
#pragma unroll
      for (int row = 0; row < 2; ++row)
        acc[row] += (sums[0][2 * row] + sums[1][2 * row + 1]) * half_of<T>(scale, row);
    }
  }
};

// Where n is not a multiple of 16, the last block goes over some rows again.
template <typename T>
__global__ void __launch_bounds__(32 * MOST_WARPS)
int4_few_tokens_kernel(const uint2* x, const uint4* words, const T* scales, T* y, long long m,
                       long long n, long long group_count) {
  extern __shared__ float parts[][TOKENS * ROWS];  // one for each warp
  const unsigned warp = warp_index(), warps = blockDim.x / 32, tokens = m;
  const unsigned q = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const unsigned groups = group_count, first_row = min(blockIdx.x * ROWS, unsigned(n) - ROWS);
  const unsigned row_start = (first_row + q) * groups;
  const unsigned x_start = 32 * groups * min(q / 2, tokens - 1) + 4 * (q % 2) + t;
  words += t;
  asm("" : "+l"(words));  // or the compiler adds t again at each step

  // The block starts before the last kernel has ended, and uses that time to warm L2.
  const unsigned early = row_start + t / 2 * 8 * groups + min(2 * warp + t % 2, groups - 1);
  if (warp < EARLY_STEPS) prefetch_to_l2(words + 4ull * early);
  for (unsigned i = 32 * threadIdx.x; i < ROWS * groups; i += 32 * blockDim.x)
    prefetch_to_l2(scales + first_row * groups + i);
  const unsigned threads = gridDim.x * blockDim.x;
  for (unsigned i = threadIdx.x * gridDim.x + blockIdx.x; i < 4 * tokens * groups; i += threads)
    prefetch_to_l2(x + 8 * i);
  wait_for_previous_kernel();

  Step<T> step{};
  const auto load = [&](unsigned first) {  // a group past the end gets a scale of 0
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const unsigned at = row_start + 8 * row * groups + first;
      step.words[0][row] = load_past_l1(words + 4ull * at);
      if (first + 1 < groups) step.words[1][row] = load_past_l1(words + 4ull * at + 4);
      step.scales[row] = first + t % 2 < groups ? scales[at + t % 2].bits : 0;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (i < 4 || first + 1 < groups) step.x[i / 4][i % 4] = (x + (x_start + 32 * first))[8 * i];
  };

  // Loads end the loop. At its start, the compiler would spread them out and wait for each in turn.
  float acc[2] = {};
  unsigned first = 2 * warp;
  if (first < groups) load(first);
#pragma unroll 1
  while (first < groups) {
    step.add_to(acc);
    if ((first += 2 * warps) < groups) load(first);
  }
  let_next_kernel_start();

  parts[warp][t * ROWS + q] = acc[0], parts[warp][t * ROWS + q + 8] = acc[1];
  __syncthreads();
  for (unsigned i = threadIdx.x; i < tokens * ROWS; i += blockDim.x) {
    float sum = 0;
#pragma unroll 4
    for (int each = 0; each < warps; ++each) sum += parts[each][i];
    y[i / ROWS * n + first_row + i % ROWS].set(sum * UNITS_IN_ONE<T>);
  }
}
