// Flash attention's forward pass on Hopper, after FlashAttention-3.
//
// One block stays on each SM. Its producer thread takes tiles of queries from a queue, and streams
// their keys and values into shared memory through TMA. Each consumer warpgroup owns a strip of 64
// queries. At each step it starts two products, this block's S = Q·Kᵀ and the block before's
// O += P·V, and takes the softmax of S while the second runs. The warpgroups start theirs in
// turns (ping-pong), so the tensor cores have work during each one's exponentials.
#include <_attention.cuh>

constexpr int STAGES = 2;

struct alignas(16) Strip {
  int head, row, key_blocks;  // no key blocks: the queue is empty
};

template <int D, int KEYS, int CONSUMERS>
struct ForwardShared {
  Block<64, D> q[CONSUMERS];
  Block<KEYS, D> k[STAGES], v[STAGES];
  Strip strips[CONSUMERS];  // each comes with its q
  Handover q_turn[CONSUMERS], k_turn[STAGES], v_turn[STAGES];
};

// The online softmax of a thread's two rows, in base 2. Four threads share a row.
struct Softmax {
  float top[2] = {-INF, -INF}, sum[2] = {0, 0};  // the running maximum, and this thread's sum

  // Turns scores into weights, and gives the factors that correct the earlier weights.
  template <int COUNT>
  __device__ void absorb(float (&s)[COUNT], float scale, float (&rescale)[2]) {
    float most[2] = {s[0], s[2]};
    FOR_EACH(i, s) most[lower(i)] = fmaxf(most[lower(i)], s[i]);
    FOR_EACH(r, top) {
      most[r] = fmaxf(most[r], __shfl_xor_sync(~0u, most[r], 1));
      most[r] = fmaxf(most[r], __shfl_xor_sync(~0u, most[r], 2)) * scale;
      const float next = fmaxf(most[r], top[r]);
      rescale[r] = fast_exp2(top[r] - next);
      top[r] = next, sum[r] *= rescale[r];
    }
    FOR_EACH(i, s) {
      s[i] = fast_exp2(s[i] * scale - top[lower(i)]);
      sum[lower(i)] += s[i];
    }
  }
};

template <typename T, int D, int KEYS, int CONSUMERS>
__global__ void __launch_bounds__((CONSUMERS + 1) * WARPGROUP, 1) attention_forward_kernel(
    const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
    const __grid_constant__ TensorMap v, T* out,
    float* log_sum,  // null where no backward pass follows
    unsigned* queue,  // starts at 0; null where blocks can take every gridDim.x-th tile
    long long kv_heads, long long group, long long tokens, long long head_dim, long long causal,
    long long band, float scale) {
  using Shared = ForwardShared<D, KEYS, CONSUMERS>;
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  const int warp = warp_index(), seq = tokens;

  if (threadIdx.x == 0) {
    prefetch_map(q), prefetch_map(k), prefetch_map(v);
    for (auto& turn : shared.q_turn) turn.init(1, 4);
    for (auto& turn : shared.k_turn) turn.init(1, 4 * CONSUMERS);
    for (auto& turn : shared.v_turn) turn.init(1, 4 * CONSUMERS);
    barrier_init_fence();
  }
  __syncthreads();

  if (warp < 4) {
    release_registers<CONSUMERS == 2 ? 40 : 32>();
    if (warp > 0 || !elected()) return;
    // A KV head's strips are counted through its query heads first, so a tile's strips need
    // nearly the same keys. The longest tiles go first, and the short ones fill the end.
    const unsigned heads = group, strips = (seq + 63) / 64 * heads;
    const unsigned ranks = (strips + CONSUMERS - 1) / CONSUMERS, tiles = kv_heads * ranks;
    Ring<STAGES> k_ring, v_ring;
    auto load = [](Block<KEYS, D>* blocks, Handover* turns, Ring<STAGES>& ring,
                   const TensorMap& map, int head, int block) {
      turns[ring.stage].wait_empty(ring.parity);
      blocks[ring.stage].load(map, head, block * KEYS, turns[ring.stage].expect(sizeof(blocks[0])));
      ring.advance();
    };
    int lap = 0, v_head = -1, v_block;  // values go one step behind keys
    for (unsigned tile = blockIdx.x; tile < tiles; ++lap) {
      const Place place(tiles - 1 - tile, kv_heads, ranks, band);
      const int last = strips - 1 - (ranks - 1 - place.rank) * CONSUMERS;
      const int keys = causal ? min(int(last / heads * 64 + 64), seq) : seq;
      auto strip_of = [&](int consumer) {  // a tile that lacks strips repeats the first
        const unsigned strip = max(last - consumer, 0);
        return Strip{int(place.head * heads + strip % heads), int(strip / heads * 64),
                     (keys + KEYS - 1) / KEYS};
      };
#pragma unroll 1
      for (int c = 0; c < CONSUMERS; ++c)
        shared.q[c].prefetch(q, strip_of(c).head, strip_of(c).row);
#pragma unroll 1
      for (int block = 0; block * KEYS < keys; ++block) {
        load(shared.k, shared.k_turn, k_ring, k, place.head, block);
        if (v_head >= 0) load(shared.v, shared.v_turn, v_ring, v, v_head, v_block);
        v_head = place.head, v_block = block;
#pragma unroll 1
        for (int c = 0; c < CONSUMERS && block == 0; ++c) {
          const Strip strip = strip_of(c);
          shared.q_turn[c].wait_empty(lap);
          shared.strips[c] = strip;
          shared.q[c].load(q, strip.head, strip.row, shared.q_turn[c].expect(sizeof(shared.q[c])));
        }
      }
      tile = gridDim.x + (queue ? atomicAdd(queue, 1) : tile);
    }
    load(shared.v, shared.v_turn, v_ring, v, v_head, v_block);
    for (int c = 0; c < CONSUMERS; ++c) {
      shared.q_turn[c].wait_empty(lap);
      shared.strips[c].key_blocks = 0;
      shared.q_turn[c].expect(0);
    }
  } else {
    claim_registers<CONSUMERS == 2 ? 232 : 160>();
    const int me = warp / 4 - 1;
    float o[D / 2] = {}, s[KEYS / 2], rescale[2];
    unsigned p[KEYS / 4];
    Softmax softmax;
    Ring<STAGES> k_ring, v_ring;
    Strip strip;
    int lap = 0, block = 0;

    auto take_strip = [&] {
      shared.q_turn[me].wait_full(lap++);
      strip = shared.strips[me], block = 0;
      strip.key_blocks = uniform(strip.key_blocks);
    };
    auto start_qk = [&] {
      shared.k_turn[k_ring.stage].wait_full(k_ring.parity);
      named_sync(1 + me, 2 * WARPGROUP);
      start_scores<T>(s, shared.q[me], 0, shared.k[k_ring.stage]);
    };
    auto start_pv = [&] {
      shared.v_turn[v_ring.stage].wait_full(v_ring.parity);
      start_weighted_sum<T>(o, p, shared.v[v_ring.stage]);
    };
    auto pass_turn = [&] { named_arrive(1 + (me + 1) % CONSUMERS, 2 * WARPGROUP); };
    auto weigh_scores = [&] {
      pin(s);
      shared.k_turn[k_ring.stage].release(), k_ring.advance();
      const int key = block * KEYS;
      if (++block == strip.key_blocks) shared.q_turn[me].release();
      if (key + KEYS > (causal ? strip.row + 1 : seq)) {  // only the diagonal and the end
        const int last = (causal ? strip.row + own_row() : seq - 1) - key - own_column();
        const int lasts[2] = {last, causal ? last + 8 : last};
        FOR_EACH(i, s) s[i] = column(i) > lasts[lower(i)] ? -INF : s[i];
      }
      softmax.absorb(s, scale, rescale);
      pin(s);
    };
    auto finish_pv = [&] {
      // This passes at once, but its branch keeps ptxas from moving the wait above the softmax.
      shared.v_turn[v_ring.stage].wait_full(v_ring.parity);
      wgmma_wait<0>();
      pin(o), pin(p);
      shared.v_turn[v_ring.stage].release(), v_ring.advance();
    };
    auto store = [&](const Strip& strip, Softmax softmax) {
      const long long first = strip.head * tokens + strip.row;
      FOR_EACH(r, softmax.sum) {
        float& sum = softmax.sum[r];
        sum += __shfl_xor_sync(~0u, sum, 1);
        sum += __shfl_xor_sync(~0u, sum, 2);
        if (log_sum && own_column() == 0 && strip.row + own_row() + 8 * r < seq)
          log_sum[first + own_row() + 8 * r] = softmax.top[r] + __log2f(sum);
      }
      store_rows(out + first * head_dim, head_dim, seq - strip.row, head_dim, o,
                 __fdividef(1, softmax.sum[0]), __fdividef(1, softmax.sum[1]));
    };

    if (me == CONSUMERS - 1) pass_turn();
    take_strip();
    start_qk(), pass_turn();
    wgmma_wait<0>();
    weigh_scores();
    narrow<T>(p, s);
    while (true) {
      while (block < strip.key_blocks) {
        start_qk(), start_pv(), pass_turn();
        wgmma_wait<1>();
        weigh_scores();
        finish_pv();
        FOR_EACH(i, o) o[i] *= rescale[lower(i)];
        narrow<T>(p, s);
      }
      // A strip's last product runs beside the next strip's first, so the pipeline never drains.
      const Strip ending = strip;
      const Softmax totals = softmax;
      take_strip();
      if (!strip.key_blocks) {
        start_pv(), finish_pv();
        store(ending, totals);
        return;
      }
      start_qk(), start_pv(), pass_turn();
      wgmma_wait<1>();
      softmax = {};
      weigh_scores();
      finish_pv();
      narrow<T>(p, s);
      store(ending, totals);
      FOR_EACH(i, o) o[i] = 0;
    }
  }
}
