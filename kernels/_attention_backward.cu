// Flash attention's backward pass on Hopper in five products, for heads of up to 128.
//
// A block keeps 128 keys and their dK and dV, 64 to each of two consumer warpgroups, and streams
// queries past them. Scores are transposed, so Pᵀ and dSᵀ are operands where they lie:
//
//     Sᵀ = K·Qᵀ    dPᵀ = V·dOᵀ    dV += Pᵀ·dO    dK += dSᵀ·Q    dQ += dS·K
//
// It stays on its SM and takes such items from a queue. Beside the consumers run a producer thread,
// which loads, and two writer threads, which send dQ off.
//
// Every block of keys adds to the same dQ, in fp32 in L2. A counter for each block of queries makes
// them add in a fixed order, so the result is the same at every run. That order is the queue's, so
// a block only ever waits for one that has started.
#include <_attention.cuh>

constexpr int KEYS = 128;
constexpr int DQ_FLOATS = 2 * 64 * 64;  // of a step: each consumer's square, in register order

// Runs first. It writes each row's δ = Σ O ∘ dO beside its log-sum, and zeroes the counters. Rows
// past the end get a log-sum of ∞, and so weights of 0.
template <typename T, int D>
__global__ void attention_delta_kernel(const T* out, const T* d_out, const float* log_sum,
                                       float* padded_log_sum, float* delta, unsigned* counters,
                                       long long counter_count, long long seq, long long padded,
                                       long long head_dim) {
  const long long thread = blockIdx.x * (long long)blockDim.x + threadIdx.x, at = thread / 8;
  const unsigned per_head = padded / (blockDim.x / 8), head = blockIdx.x / per_head;
  const long long row = at - head * padded, from = head * seq + row;
  if (thread < counter_count) counters[thread] = 0;
  struct alignas(16) Eight { T x[8]; };
  float sum = 0;
#pragma unroll
  for (int column = 0; column < D; column += 64) {  // eight threads share a row
    const int own = column + threadIdx.x % 8 * 8;
    if (row >= seq || own >= head_dim) continue;
    const Eight a = *(Eight*)(out + from * head_dim + own);
    const Eight b = *(Eight*)(d_out + from * head_dim + own);
    FOR_EACH(i, a.x) sum += a.x[i].get() * b.x[i].get();
  }
  for (int lanes = 1; lanes < 8; lanes *= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
  if (threadIdx.x % 8 == 0) delta[at] = sum, padded_log_sum[at] = row < seq ? log_sum[from] : INF;
}

// Runs last, and rounds dQ's sums.
template <typename T, int D>
__global__ void attention_dq_kernel(const float4* sums, T* dq, long long seq, long long head_dim,
                                    float scale) {
  constexpr int QUERIES = DQ_FLOATS / D;
  const unsigned blocks = (seq + QUERIES - 1) / QUERIES, consumer = threadIdx.x / WARPGROUP;
  const int row = blockIdx.x % blocks * QUERIES + (D == 64 ? 64 * consumer : 0);
  const int column = D == 64 ? 0 : 64 * consumer;
  alignas(16) float x[32];
  sums += (2ll * blockIdx.x + consumer) * 8 * WARPGROUP + threadIdx.x % WARPGROUP;
  for (int i = 0; i < 8; ++i) ((float4*)x)[i] = sums[i * WARPGROUP];
  store_rows(dq + (blockIdx.x / blocks * seq + row) * head_dim + column, head_dim, seq - row,
             head_dim - column, x, scale * LN_2, scale * LN_2);
}

// A block of keys, and the blocks of queries that it meets: `count` from `first`, by `stride`.
struct Item {
  int part, key, first, count, stride;  // a count of 0: the queue is empty
};

template <int D, int QUERIES>
struct BackwardShared {
  Block<KEYS, D> k, v;
  Block<QUERIES, D> q[2], d_out[2];
  Block<KEYS, QUERIES> ds[2];
  float4 dq[2][DQ_FLOATS / 4];
  float log_sum[2][QUERIES], delta[2][QUERIES];
  Item item;  // comes with k and v
  Handover kv_turn, q_turn[2], do_turn[2], ds_turn[2], dq_turn[2];
};

// Adds one step's dQ to the sums as the `turn`th to do so. The first overwrites them.
__device__ inline void add_in_turn(float* sums, unsigned* counter, unsigned turn, const void* from,
                                   Handover& handover, unsigned lap) {
  for (unsigned seen = 0; seen != turn;)
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  asm volatile("fence.proxy.async.global;" ::: "memory");
  handover.wait_full(lap);
  if (turn == 0) bulk_store(sums, shared_address(from), 4 * DQ_FLOATS);
  else
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
                 ::"l"(sums), "r"(shared_address(from)), "n"(4 * DQ_FLOATS) : "memory");
  tma_store_commit();
  tma_store_wait<0>();
  barrier_arrive(shared_address(&handover.empty));
  asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory");
  asm volatile("st.release.gpu.u32 [%0], %1;" ::"l"(counter), "r"(turn + 1) : "memory");
}

// A part is `share` query heads of one KV head. Each part has a dK and a dV of its own.
template <typename T, int D>
__global__ void __launch_bounds__(3 * WARPGROUP, 1) attention_backward_kernel(
    const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap d_out,
    const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v,
    const float* log_sum, const float* delta, float* dq_sums, T* dk, T* dv,
    unsigned* counters,  // the queue, then one for each block of queries; all start at 0
    long long parts, long long share, long long group, long long tokens, long long padded,
    long long head_dim, long long causal, long long early, long long band, float scale) {
  constexpr int QUERIES = DQ_FLOATS / D;
  using Shared = BackwardShared<D, QUERIES>;
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  const int warp = warp_index(), seq = tokens, heads = share;
  const int blocks = (seq + QUERIES - 1) / QUERIES;

  if (threadIdx.x == 0) {
    prefetch_map(q), prefetch_map(k), prefetch_map(v), prefetch_map(d_out);
    shared.kv_turn.init(1, 8 + 2);  // eight consumer warps, and the writers
    for (int i = 0; i < 2; ++i) {
      shared.q_turn[i].init(1, 8), shared.do_turn[i].init(1, 8);
      shared.ds_turn[i].init(8, 8), shared.dq_turn[i].init(8, 1);
    }
    barrier_init_fence();
  }
  __syncthreads();

  unsigned step = 0;  // counted across items: it picks a buffer, step % 2, and its lap, step / 2
  if (warp < 4) {
    release_registers<24>();
    if (warp == 3 || !elected()) return;
    if (warp == 0) {  // the producer
      const unsigned ranks = (seq + KEYS - 1) / KEYS, items = parts * ranks;
#pragma unroll 1
      for (int lap = 0;; ++lap) {
        const unsigned index = atomicAdd(counters, 1);
        if (index >= items) {
          shared.kv_turn.wait_empty(lap);
          shared.item.count = 0;
          shared.kv_turn.expect(0);
          return;
        }
        // In the `early` parts the last keys go first, and each block starts at its diagonal. So it
        // meets any query two steps after the block ahead of it, and seldom waits. That order ends
        // on long items. So the other parts go longest first, and from the last query backwards.
        const bool is_early = index < unsigned(early) * ranks;
        const Place place(is_early ? index : items - 1 - index, is_early ? early : parts - early,
                          ranks, band);
        const int part = is_early ? place.head : parts - 1 - place.head;
        const int key = (ranks - 1 - place.rank) * KEYS, first = causal ? key / QUERIES : 0;
        const Item item = is_early ? Item{part, key, first, blocks - first, 1}
                                   : Item{part, key, blocks - 1, blocks - first, -1};
        const int kv_head = unsigned(part * heads) / unsigned(group);
        shared.k.prefetch(k, kv_head, key), shared.v.prefetch(v, kv_head, key);
#pragma unroll 1
        for (int i = 0; i < item.count; ++i)
#pragma unroll 1
          for (int h = 0; h < heads; ++h, ++step) {
            const int at = step % 2, head = part * heads + h;
            const int row = (item.first + i * item.stride) * QUERIES;
            auto load = [&](Block<QUERIES, D>& block, const TensorMap& map, float* to,
                            const float* from, Handover& turn) {
              turn.wait_empty(step / 2);
              const unsigned barrier = turn.expect(sizeof(block) + 4 * QUERIES);
              block.load(map, head, row, barrier);
              bulk_load(shared_address(to), from + head * padded + row, 4 * QUERIES, barrier);
            };
            load(shared.q[at], q, shared.log_sum[at], log_sum, shared.q_turn[at]);
            load(shared.d_out[at], d_out, shared.delta[at], delta, shared.do_turn[at]);
            if (i + h > 0) continue;
            shared.kv_turn.wait_empty(lap);
            shared.item = item;
            const unsigned barrier = shared.kv_turn.expect(2 * sizeof(shared.k));
            shared.k.load(k, kv_head, key, barrier), shared.v.load(v, kv_head, key, barrier);
          }
      }
    }
#pragma unroll 1
    for (int lap = 0;; ++lap) {  // two writers, one for each buffer of dQ
      shared.kv_turn.wait_full(lap);
      const Item item = shared.item;
      if (!item.count) return;
      barrier_arrive(shared_address(&shared.kv_turn.empty));
#pragma unroll 1
      for (int i = 0; i < item.count; ++i)
#pragma unroll 1
        for (int h = 0; h < heads; ++h, ++step) {
          if (step % 2 != warp - 1) continue;
          const int block = item.first + i * item.stride;
          const long long slot = (item.part * heads + h) * blocks + block;
          const int turn = (item.stride > 0 ? block * QUERIES - item.key : item.key) / KEYS;
          add_in_turn(dq_sums + slot * DQ_FLOATS, counters + 1 + slot, turn, shared.dq[step % 2],
                      shared.dq_turn[step % 2], step / 2);
        }
    }
  } else {
    claim_registers<240>();
    const int me = warp / 4 - 1, lane = threadIdx.x % 32;
    float dq[32];
    // A step's dQ needs both warpgroups' dS. It runs a step late, so neither waits for the other.
    auto start_dq = [&](unsigned step) {
      const auto ds = descriptor(shared.ds[step % 2].address(0, D == 64 ? me : 0));
      const auto keys = descriptor(shared.k.address(0, D == 64 ? 0 : me));
      shared.ds_turn[step % 2].wait_full(step / 2);
      wgmma_fence();
#pragma unroll
      for (int key = 0; key < KEYS; key += 16)
        wgmma<T, MN_MAJOR, MN_MAJOR>(dq, ds + key * 128 / 16, keys + key * 128 / 16, key > 0);
      wgmma_commit();
    };
    auto hand_over_dq = [&](unsigned step) {
      pin(dq);
      shared.ds_turn[step % 2].release();
      shared.dq_turn[step % 2].wait_empty(step / 2);
      float4* to = shared.dq[step % 2] + me * 8 * WARPGROUP + threadIdx.x % WARPGROUP;
#pragma unroll
      for (int i = 0; i < 32; i += 4)
        to[i / 4 * WARPGROUP] = {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]};
      shared.dq_turn[step % 2].filled();
    };

    for (int lap = 0;; ++lap) {
      shared.kv_turn.wait_full(lap);
      const int steps = uniform(shared.item.count) * heads, part = uniform(shared.item.part);
      if (!steps) return;
      const int key = uniform(shared.item.key) + 64 * me;
      const int stride = uniform(shared.item.stride) * QUERIES;
      int row = uniform(shared.item.first) * QUERIES, head = 0;
      float dk_sum[D / 2] = {}, dv_sum[D / 2] = {};

      auto take_step = [&](bool is_first) {
        const int at = step % 2;
        float s[QUERIES / 2], dp[QUERIES / 2];
        unsigned p[QUERIES / 4], ds[QUERIES / 4];
        shared.q_turn[at].wait_full(step / 2);
        start_scores<T>(s, shared.k, 64 * me, shared.q[at]);
        shared.do_turn[at].wait_full(step / 2);
        start_scores<T>(dp, shared.v, 64 * me, shared.d_out[at]);
        wgmma_wait<1>();
        pin(s);
        FOR_EACH(i, s) s[i] = fast_exp2(s[i] * scale - of_column(shared.log_sum[at], i));
        // Only the diagonal and the end have a mask. Coming last, it holds the exponentials here.
        if (causal ? row < key + 64 : key + 64 > seq) {
          int firsts[2];
          FOR_EACH(r, firsts) {
            const int own = key + own_row() + 8 * r;
            firsts[r] = causal ? own - row - own_column() : own < seq ? 0 : QUERIES;
          }
          FOR_EACH(i, s) s[i] = column(i) < firsts[lower(i)] ? 0 : s[i];
        }
        wgmma_wait<0>();
        pin(dp);
        FOR_EACH(i, s) dp[i] = s[i] * (dp[i] - of_column(shared.delta[at], i));
        narrow<T>(p, s), narrow<T>(ds, dp);
        pin(p), pin(ds);

        if (!is_first) start_dq(step - 1);
        shared.ds_turn[at].wait_empty(step / 2);  // dSᵀ goes to shared memory, for both to read
        const unsigned own = swizzled((16 * (warp - 4) + lane % 16) * 128 + lane / 16 * 16);
#pragma unroll
        for (int i = 0; i < QUERIES / 16; ++i)
          store_matrices(shared.ds[at].address(0, i / 4) + (own ^ i % 4 * 32), ds[4 * i],
                         ds[4 * i + 1], ds[4 * i + 2], ds[4 * i + 3]);
        shared.ds_turn[at].filled();
        start_weighted_sum<T>(dv_sum, p, shared.d_out[at]);
        start_weighted_sum<T>(dk_sum, ds, shared.q[at]);
        if (!is_first) wgmma_wait<2>(), hand_over_dq(step - 1);
        wgmma_wait<0>();
        pin(dv_sum), pin(dk_sum), pin(p), pin(ds);
        shared.q_turn[at].release(), shared.do_turn[at].release();
        if (++head == heads) head = 0, row += stride;
        ++step;
      };
      take_step(true);  // apart, as no dQ is due yet
#pragma unroll 1
      for (int i = 1; i < steps; ++i) take_step(false);
      start_dq(step - 1), wgmma_wait<0>();
      shared.kv_turn.release();
      hand_over_dq(step - 1);
      const long long first = (part * tokens + key) * head_dim;
      store_rows(dv + first, head_dim, seq - key, head_dim, dv_sum, 1, 1);
      store_rows(dk + first, head_dim, seq - key, head_dim, dk_sum, scale * LN_2, scale * LN_2);
    }
  }
}
