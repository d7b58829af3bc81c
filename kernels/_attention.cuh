// What attention's Hopper kernels share: blocks of rows in shared memory, and products of them.
#pragma once

#include <_hopper.cuh>

constexpr int SHARED_BYTES = 227 * 1024;  // all that an SM has
#define INF __int_as_float(0x7f800000)
[[maybe_unused]] constexpr float LN_2 = 0.69314718f;

// Rows of a head as TMA leaves them: panels of 64 columns, which are one 128-byte swizzle wide.
template <int ROWS, int COLUMNS>
struct alignas(1024) Block {
  static constexpr int PANEL_BYTES = ROWS * 128;
  char panels[COLUMNS / 64][PANEL_BYTES];

  __device__ unsigned address(int row = 0, int panel = 0) const {
    return shared_address(this) + panel * PANEL_BYTES + row * 128;
  }
  // Heads count across the batch. What lies past the sequence or the head arrives as zeros.
  __device__ void load(const TensorMap& map, int head, int row, unsigned barrier) {
    for (int panel = 0; panel < COLUMNS / 64; ++panel)
      tma_load(address(0, panel), map, barrier, 64 * panel, row, head, 0);
  }
  __device__ static void prefetch(const TensorMap& map, int head, int row) {  // into L2
    for (int panel = 0; panel < COLUMNS / 64; ++panel)
      asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, 0}];" ::"l"(&map),
                   "r"(64 * panel), "r"(row), "r"(head));
  }
};

// A buffer that its writers and its readers take in turns, once in each lap.
struct Handover {
  unsigned long long full, empty;

  __device__ void init(int writers, int readers) {
    barrier_init(shared_address(&full), writers);
    barrier_init(shared_address(&empty), readers);
  }
  __device__ void wait_empty(unsigned lap) { barrier_wait(shared_address(&empty), ~lap & 1); }
  __device__ void wait_full(unsigned lap) { barrier_wait(shared_address(&full), lap & 1); }
  // One thread announces its loads, and gets the barrier that they report to.
  __device__ unsigned expect(unsigned bytes) {
    barrier_arrive_expecting(shared_address(&full), bytes);
    return shared_address(&full);
  }
  // Each warp counts once.
  __device__ void filled() {
    async_fence();
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier_arrive(shared_address(&full));
  }
  __device__ void release() {
    if (threadIdx.x % 32 == 0) barrier_arrive(shared_address(&empty));
  }
};

// Work is dealt out in bands of heads that fit L2 together, and within a band rank by rank.
struct Place {
  int head, rank;
  __device__ Place(unsigned index, unsigned heads, unsigned ranks, unsigned band) {
    const unsigned first = index / (band * ranks) * band, within = index - first * ranks;
    band = min(band, heads - first);
    head = first + within % band, rank = within / band;
  }
};

// Starts d = A·Bᵀ, for the 64 rows of A from `row` on.
template <typename T, int M, int N, int D>
__device__ inline void start_scores(float (&d)[N / 2], const Block<M, D>& a, int row,
                                    const Block<N, D>& b) {
  const auto from_a = descriptor(a.address(row)), from_b = descriptor(b.address());
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < D; k += 16)
    wgmma<T, K_MAJOR, K_MAJOR>(d, from_a + (k / 64 * a.PANEL_BYTES + k % 64 * 2) / 16,
                               from_b + (k / 64 * b.PANEL_BYTES + k % 64 * 2) / 16, k > 0);
  wgmma_commit();
}

// Starts d += A·B, with A in registers: one product's result is laid out as the next one's operand.
template <typename T, int N, int D>
__device__ inline void start_weighted_sum(float (&d)[D / 2], unsigned (&a)[N / 4],
                                          const Block<N, D>& b) {
  const auto from_b = descriptor(b.address(), b.PANEL_BYTES);
  pin(d), pin(a);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < N; k += 16) wgmma<T, MN_MAJOR>(d, a + k / 4, from_b + k * 128 / 16, true);
  wgmma_commit();
}

// Element i of a thread's share of a product is in row own_row() + 8 * lower(i) of the
// warpgroup's 64, and in column own_column() + column(i).
__device__ inline int own_row() { return threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 32 / 4; }
__device__ inline int own_column() { return threadIdx.x % 4 * 2; }
__device__ constexpr int lower(int i) { return i / 2 % 2; }
__device__ constexpr int column(int i) { return i / 4 * 8 + i % 2; }

// Of one value for each column, that of element i. Two neighbours share a load.
__device__ inline float of_column(const float* values, int i) {
  const float2 pair = *(const float2*)(values + own_column() + column(i & ~1));
  return i % 2 ? pair.y : pair.x;
}

// Tells the compiler that a warp's threads agree, so that it can use uniform registers.
__device__ inline int uniform(int x) { return __shfl_sync(~0u, x, 0); }

#define FOR_EACH(i, array) \
  _Pragma("unroll") for (int i = 0; i < int(sizeof(array) / sizeof(array[0])); ++i)

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <typename T, int COUNT>
__device__ inline void narrow(unsigned (&pairs)[COUNT / 2], const float (&x)[COUNT]) {
  FOR_EACH(i, pairs) pairs[i] = packed<T>(x[2 * i], x[2 * i + 1]);
}

// Writes a warpgroup's result, times a factor for each of a thread's two rows, as far as `rows`
// and `columns` reach. The four threads of a row first swap pairs, so that each stores 16 bytes.
template <typename T, int COUNT>
__device__ inline void store_rows(T* to, int stride, int rows, int columns, const float (&x)[COUNT],
                                  float upper_factor, float lower_factor) {
  const int quarter = threadIdx.x % 4;
  to += own_row() * stride + 8 * quarter;
#pragma unroll
  for (int piece = 0; piece < COUNT / 8; ++piece) {
    const int below = piece % 2, first = piece / 2 * 16 + 2 * below;
    const float factor = below ? lower_factor : upper_factor;
    unsigned pairs[4];
    FOR_EACH(j, pairs)
      pairs[j] = packed<T>(x[first + 4 * j] * factor, x[first + 4 * j + 1] * factor);
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2)
      FOR_EACH(j, pairs) {
        if (j & bit) continue;
        const bool high = quarter & bit;
        const unsigned got = __shfl_xor_sync(~0u, high ? pairs[j] : pairs[j + bit], bit);
        pairs[j] = high ? got : pairs[j], pairs[j + bit] = high ? pairs[j + bit] : got;
      }
    if (own_row() + 8 * below < rows && piece / 2 * 32 + 8 * quarter < columns)
      *(uint4*)(to + 8 * below * stride + piece / 2 * 32) = {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
}
