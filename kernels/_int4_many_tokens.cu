// The int4 linear layer for any number of tokens: yᵀ = W · xᵀ.
//
// The weights are wgmma's first operand, which it takes from registers. The tokens are the second,
// which TMA brings and no thread ever loads. So unpacking costs the same for 16 tokens as for 128.
//
// A layer has few tiles, so its sum along k is shared out: among the blocks of a cluster, and among
// the WAYS teams of warpgroups in a block. The parts are added through shared memory, in a fixed
// order and with no second launch.

#include <_int4_unpack.cuh>

constexpr int BOX = 64;  // activations in 128 bytes, which is as wide as TMA swizzles

// acc += a group's weights · its activations, with each row's half of `scale`. Whichever a thread
// has fewer of is scaled: its 32 registers of weights, or its TOKENS / 2 sums.
template <typename T, int TOKENS>
__device__ inline void multiply_group(float (&acc)[TOKENS / 2], const uint4 (&words)[2],
                                      unsigned x_address, unsigned scale) {
  constexpr bool SCALES_SUMS = TOKENS <= 64;
  const unsigned doubled[2] = {__byte_perm(scale, 0, 0x1010), __byte_perm(scale, 0, 0x3232)};
  float sums[TOKENS / 2];
#pragma unroll
  for (int box = 0; box < GROUP / BOX; ++box) {  // one is unpacked while the other multiplies
    unsigned a[4][4];
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) {
      unpack_slice<T>(a[slice], words, 4 * box + slice);
#pragma unroll
      for (int i = 0; i < 4 && !SCALES_SUMS; ++i)
        a[slice][i] = multiply_add<T>(a[slice][i], doubled[i % 2], 0);
      pin(a[slice]);
    }
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < 4; ++slice)
      wgmma<T, K_MAJOR>(SCALES_SUMS ? sums : acc, a[slice],
                        descriptor(x_address) + 8 * TOKENS * box + 2 * slice,
                        !SCALES_SUMS || box || slice);
    wgmma_commit();
  }
  wgmma_wait<0>();
  pin(SCALES_SUMS ? sums : acc);
#pragma unroll
  for (int i = 0; i < TOKENS / 2 && SCALES_SUMS; ++i)
    acc[i] += sums[i] * half_of<T>(scale, i / 2 % 2);
}

// The scales of a thread's two rows, which are too ragged for TMA. The four threads that share the
// rows load two steps' groups at a time, two steps before they are needed.
template <typename T, int WAYS>
struct Scales {
  const T* rows[2];
  int last_group;
  unsigned short coming[2];
  unsigned held;

  __device__ void load(int step) {
    const int t = threadIdx.x % 4, group = min(2 * (step + t / 2 * WAYS) + t % 2, last_group);
    coming[0] = rows[0][group].bits, coming[1] = rows[1][group].bits;
  }
  __device__ void move_to(int step) {
    held = __byte_perm(coming[0], coming[1], 0x5410);
    load(step + 2 * WAYS);
  }
  __device__ unsigned of(int held_group) const { return __shfl_sync(~0u, held, held_group, 4); }
};

// Each team has WARPS warps. Block w % split adds up the parts of every team's warp w, and returns
// true in the warp that did. The parts overwrite the stages, and complete the barrier `arrived`.
template <int WARPS, int WAYS, int COUNT>
__device__ inline bool add_parts(float (&acc)[COUNT], char* memory, unsigned arrived,
                                 unsigned split) {
  constexpr unsigned PART_BYTES = 32 * sizeof(acc);
  const unsigned way = warp_index() / WARPS, warp = warp_index() % WARPS;
  const unsigned rank = cluster_rank(), owner = warp % split;
  const unsigned owned = (WARPS - rank + split - 1) / split;
  if (threadIdx.x == 0) barrier_arrive_expecting(arrived, owned * split * WAYS * PART_BYTES);
  cluster_arrive_relaxed();
  cluster_wait();
  if (way == WAYS) return false;

  float4* parts = (float4*)(memory + (warp - owner) * WAYS * PART_BYTES) + threadIdx.x % 32;
  const unsigned to = in_block(shared_address(parts) + (rank * WAYS + way) * PART_BYTES, owner);
#pragma unroll
  for (int i = 0; i < COUNT; i += 4) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
                 " [%0], {%2, %3, %4, %5}, [%1];"
                 ::"r"(to + 128 * i), "r"(in_block(arrived, owner)),
                 "f"(acc[i]), "f"(acc[i + 1]), "f"(acc[i + 2]), "f"(acc[i + 3]) : "memory");
    acc[i] = acc[i + 1] = acc[i + 2] = acc[i + 3] = 0;
  }
  if (rank != owner || way != 0) return false;

  barrier_wait(arrived, 0);
#pragma unroll 1
  for (int part = 0; part < split * WAYS; ++part)
#pragma unroll
    for (int i = 0; i < COUNT; i += 4, parts += 32) {
      const float4 more = *parts;
      acc[i] += more.x, acc[i + 1] += more.y, acc[i + 2] += more.z, acc[i + 3] += more.w;
    }
  return true;
}

// A thread's sums of two neighbouring rows, for tokens 0, 1, 8, 9 and so on from `token0`.
template <typename T, int COUNT>
__device__ inline void store(const float (&acc)[COUNT], T* y, int m, int n, int token0, int row) {
#pragma unroll
  for (int i = 0; i < COUNT / 2; ++i) {
    const int token = token0 + i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
    if (token >= m) break;
    const unsigned pair = packed<T>(acc[at] * UNITS_IN_ONE<T>, acc[at + 2] * UNITS_IN_ONE<T>);
    T* to = y + (long long)token * n + row;
    if (n % 2 == 0) {
      *(unsigned*)to = pair;
    } else {
      to[0].bits = pair;
      if (row + 1 < n) to[1].bits = pair >> 16;
    }
  }
}

// A cluster makes one tile of y. A warp takes 16 of its rows, and a block's last warp only loads.
template <typename T, int TOKENS, int ROWS, int WAYS, int STAGES, int BLOCKS_PER_SM>
__global__ void __launch_bounds__(2 * ROWS * WAYS + 32, BLOCKS_PER_SM)
int4_many_tokens_kernel(const __grid_constant__ TensorMap x_map,
                        const __grid_constant__ TensorMap words_map, const T* scales_start, T* y,
                        long long m, long long n, long long groups, long long cluster_size) {
  constexpr int WARPS = ROWS / 16, WORDS_BYTES = 128 * ROWS, BOX_BYTES = 128 * TOKENS;
  constexpr int STAGE_BYTES = WORDS_BYTES + STEP / BOX * BOX_BYTES;
  static_assert(STAGES % WAYS == 0, "each stage belongs to one team");
  static_assert((WARPS + 7) * WAYS * 64 * TOKENS <= STAGES * STAGE_BYTES, "the parts must fit");
  extern __shared__ __align__(1024) char memory[];
  const unsigned stages = shared_address(memory), full = stages + STAGES * STAGE_BYTES;
  const unsigned empty = full + 8 * STAGES, arrived = empty + 8 * STAGES;

  const int way = warp_index() / WARPS, lane = threadIdx.x % 32;
  const unsigned split = cluster_size, steps = unsigned(groups + 1) / 2;
  const unsigned tile = blockIdx.x / split, down = unsigned(m + TOKENS - 1) / TOKENS;
  // TMA is slow to fill rows with zeros, so x's box stays inside x. What lies beyond is not stored.
  const int tokens = min(TOKENS, int(m));
  const int first_token = min(int(tile % down) * TOKENS, int(m) - tokens);
  const int first_row = tile / down * ROWS;
  const int first = steps * cluster_rank() / split, end = steps * (cluster_rank() + 1) / split;
  // Any two rows can stand for wgmma's rows r and r + 8. Neighbours make whole words of y.
  const int row = warp_index() % WARPS * 16 + lane / 4 * 2, last_row = n - 1;
  Scales<T, WAYS> scales{{scales_start + min(first_row + row, last_row) * groups,
                          scales_start + min(first_row + row + 1, last_row) * groups},
                         int(groups) - 1};

  if (way < WAYS) {
    for (const T* each : scales.rows) prefetch_to_l2(each + 2 * first);
  } else if (elected()) {
    for (int stage = 0; stage < STAGES; ++stage)
      barrier_init(full + 8 * stage, 1), barrier_init(empty + 8 * stage, WARPS);
    barrier_init(arrived, 1);
    barrier_init_fence();
    prefetch_map(x_map);
    for (int step = first; step < min(end, first + EARLY_STEPS); ++step)
      tma_prefetch(words_map, step * STEP / 8, first_row);
  }
  __syncthreads();
  wait_for_previous_kernel();

  float acc[TOKENS / 2] = {};
  if (way < WAYS) {
    unsigned first_words = way * STAGE_BYTES + swizzled(128 * row + 8 * (lane % 4));
    asm volatile("" : "+r"(first_words));  // or the compiler works it out again at each step
    scales.load(first + way);
    Ring<STAGES / WAYS> ring;
#pragma unroll 1
    for (int step = first + way, turn = 0; step < end; step += WAYS, turn ^= 1, ring.advance()) {
      if (turn == 0) scales.move_to(step);
      const unsigned stage = ring.stage * WAYS + way;
      const unsigned at = ring.stage * WAYS * STAGE_BYTES + first_words;
      barrier_wait(full + 8 * stage, ring.parity);
#pragma unroll
      for (int group = 0; group < 2; ++group) {
        uint4 words[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {  // words 2t and 2t + 1, then 2t + 8 and 2t + 9
          const uint2 low = *(const uint2*)(memory + (at ^ swizzled(128 * i + 64 * group)));
          const uint2 high = *(const uint2*)(memory + (at ^ swizzled(128 * i + 64 * group + 32)));
          words[i] = {low.x, low.y, high.x, high.y};
        }
        const unsigned x_at = stages + stage * STAGE_BYTES + WORDS_BYTES + 2 * group * BOX_BYTES;
        multiply_group<T, TOKENS>(acc, words, x_at, scales.of(2 * turn + group));
      }
      if (lane == 0) barrier_arrive(empty + 8 * stage);
    }
  } else if (elected()) {
    Ring<STAGES> ring;
#pragma unroll 1
    for (int step = first; step < end; ++step, ring.advance()) {
      const unsigned to = stages + ring.stage * STAGE_BYTES, barrier = full + 8 * ring.stage;
      barrier_wait(empty + 8 * ring.stage, ring.parity ^ 1);
      barrier_arrive_expecting(barrier, WORDS_BYTES + 2 * STEP * tokens);
      tma_load(to, words_map, barrier, step * STEP / 8, first_row);
#pragma unroll
      for (int box = 0; box < STEP / BOX; ++box)
        tma_load(to + WORDS_BYTES + box * BOX_BYTES, x_map, barrier, step * STEP + box * BOX,
                 first_token);
    }
  }
  __syncwarp();
  let_next_kernel_start();  // any sooner, its blocks would crowd onto the SMs that are free now

  if (split > 1 ? !add_parts<WARPS, WAYS>(acc, memory, arrived, split) : way == WAYS) return;
  if (first_row + row < n) store(acc, y, m, n, first_token + lane % 4 * 2, first_row + row);
}
