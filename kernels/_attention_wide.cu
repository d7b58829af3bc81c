// Flash attention's backward pass on Hopper for heads of up to 256, in two passes.
//
// A warpgroup's registers hold only one gradient of 64 rows this wide. So a block owns 64 rows, and
// its two consumer warpgroups divide the products between them. The first passes P to the second.
//
//     Owning     The first                 The second
//     keys       Sᵀ = K·Qᵀ, dV += Pᵀ·dO    dPᵀ = V·dOᵀ, dK += dSᵀ·Q
//     queries    S = Q·Kᵀ                  dP = dO·Vᵀ,  dQ += dS·K
#include <_attention.cuh>

constexpr int D = 256, ROWS = 64, STAGES = 2;

// Index 0 is Q or K, and index 1 is dO or V.
struct WideShared {
  Block<ROWS, D> owned[2];
  Block<ROWS, D> streamed[STAGES][2];
  float4 p[ROWS / 8][WARPGROUP];
  float of_queries[STAGES][2][ROWS];  // log-sums and δ
  Handover owned_turn, turn[STAGES];
};

// A part is `share` query heads of one KV head. Each part has results of its own.
template <typename T, bool OWNS_KEYS>
__global__ void __launch_bounds__(3 * WARPGROUP, 1) attention_wide_kernel(
    const __grid_constant__ TensorMap owned_0, const __grid_constant__ TensorMap owned_1,
    const __grid_constant__ TensorMap streamed_0, const __grid_constant__ TensorMap streamed_1,
    const float* log_sum, const float* delta, T* dk_or_dq, T* dv, long long parts, long long share,
    long long group, long long tokens, long long padded, long long head_dim, long long causal,
    long long band, float scale) {
  static_assert(sizeof(WideShared) <= SHARED_BYTES);
  extern __shared__ __align__(1024) char memory[];
  WideShared& shared = *(WideShared*)memory;
  const int warp = warp_index(), seq = tokens, ranks = (seq + ROWS - 1) / ROWS, heads = share;

  const Place place(gridDim.x - 1 - blockIdx.x, parts, ranks, band);  // the longest first
  const int own = ROWS * (OWNS_KEYS ? ranks - 1 - place.rank : place.rank);
  const int begin = causal && OWNS_KEYS ? own : 0;
  const int end = causal && !OWNS_KEYS ? own + ROWS : seq;

  if (threadIdx.x == 0) {
    shared.owned_turn.init(1, 1);
    for (auto& turn : shared.turn) turn.init(1, 8);
    barrier_init_fence();
  }
  __syncthreads();

  Ring<STAGES> ring;
  if (warp < 4) {
    release_registers<40>();
    if (warp > 0 || !elected()) return;
    const int first_head = place.head * heads, kv_head = unsigned(first_head) / unsigned(group);
    const unsigned barrier = shared.owned_turn.expect(sizeof(shared.owned));
    shared.owned[0].load(owned_0, OWNS_KEYS ? kv_head : first_head, own, barrier);
    shared.owned[1].load(owned_1, OWNS_KEYS ? kv_head : first_head, own, barrier);
    for (int head = first_head; head < first_head + heads; ++head)
      for (int row = begin; row < end; row += ROWS, ring.advance()) {
        auto& blocks = shared.streamed[ring.stage];
        auto& values = shared.of_queries[ring.stage];
        shared.turn[ring.stage].wait_empty(ring.parity);
        const unsigned barrier =
            shared.turn[ring.stage].expect(sizeof(blocks) + OWNS_KEYS * sizeof(values));
        blocks[0].load(streamed_0, OWNS_KEYS ? head : kv_head, row, barrier);
        blocks[1].load(streamed_1, OWNS_KEYS ? head : kv_head, row, barrier);
        if (!OWNS_KEYS) continue;
        bulk_load(shared_address(values[0]), log_sum + head * padded + row, 4 * ROWS, barrier);
        bulk_load(shared_address(values[1]), delta + head * padded + row, 4 * ROWS, barrier);
      }
  } else {
    claim_registers<232>();
    enum { P_FULL = 1, P_EMPTY };
    const int me = warp / 4 - 1;
    float sum[D / 2] = {}, x[ROWS / 2], of_rows[2];
    unsigned weights[ROWS / 4];
    if (!OWNS_KEYS)
      FOR_EACH(r, of_rows)
        of_rows[r] = (me ? delta : log_sum)[place.head * padded + own + own_row() + 8 * r];
    if (me) named_arrive(P_EMPTY, 2 * WARPGROUP);
    shared.owned_turn.wait_full(0);

    for (int head = 0; head < heads; ++head)
      for (int row = begin; row < end; row += ROWS, ring.advance()) {
        shared.turn[ring.stage].wait_full(ring.parity);
        start_scores<T>(x, shared.owned[me], 0, shared.streamed[ring.stage][me]);
        float of_query[ROWS / 2];
        FOR_EACH(i, x)
          of_query[i] =
              OWNS_KEYS ? of_column(shared.of_queries[ring.stage][me], i) : of_rows[lower(i)];
        wgmma_wait<0>();
        pin(x);
        float4* p = &shared.p[0][threadIdx.x % WARPGROUP];
        if (me == 0) {
          if (causal ? row == own : !OWNS_KEYS && row + ROWS > seq)  // the diagonal or the end
            FOR_EACH(i, x) {
              const int across = row + own_column() + column(i);
              const int down = own + own_row() + 8 * lower(i);
              if (OWNS_KEYS ? across < down : across > (causal ? down : seq - 1)) x[i] = -INF;
            }
          FOR_EACH(i, x) x[i] = fast_exp2(x[i] * scale - of_query[i]);
          named_sync(P_EMPTY, 2 * WARPGROUP);
          FOR_EACH(j, shared.p)
            p[j * WARPGROUP] = {x[4 * j], x[4 * j + 1], x[4 * j + 2], x[4 * j + 3]};
          named_arrive(P_FULL, 2 * WARPGROUP);
        } else {
          named_sync(P_FULL, 2 * WARPGROUP);
          FOR_EACH(j, shared.p) {
            const float4 four = p[j * WARPGROUP];
            const float each[4] = {four.x, four.y, four.z, four.w};
            FOR_EACH(i, each) x[4 * j + i] = each[i] * (x[4 * j + i] - of_query[4 * j + i]);
          }
          named_arrive(P_EMPTY, 2 * WARPGROUP);
        }
        if (OWNS_KEYS || me) {
          narrow<T>(weights, x);
          start_weighted_sum<T>(sum, weights, shared.streamed[ring.stage][1 - me]);
          wgmma_wait<0>();
          pin(sum), pin(weights);
        }
        shared.turn[ring.stage].release();
      }
    const float factor = me ? scale * LN_2 : 1;
    if (OWNS_KEYS || me)
      store_rows((me ? dk_or_dq : dv) + (place.head * tokens + own) * head_dim, head_dim, seq - own,
                 head_dim, sum, factor, factor);
  }
}
