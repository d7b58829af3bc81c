// C[m, n] = A[m, k] · B[k, n] on Hopper, in fp16 or bf16: the top of the matmul ladder.
//
// A block's warps specialise. One thread, the producer, asks TMA for the operands, 64 of k at a
// time, into a ring of buffers. Each consumer warpgroup multiplies 64 rows of the tile with wgmma.
// They meet only at the ring's barriers, so the loads run ahead, into the next tile too.
//
// wgmma has 64 rows but any multiple of 8 columns. So the kernel computes D = X · Yᵀ, where X and Y
// are A and Bᵀ or, SWAPPED, Bᵀ and A. Either m or n can then be cut finely, to suit a few tokens or
// to fill the last wave.
//
// Two blocks with neighbouring tiles can form a cluster. Each then loads half of the operand that
// they share, for both (multicast). Where tiles are few, several blocks split a tile's sum along k.
//
// The grid is (block of a pair, part of k, first tile). plans.py chooses all of this.

#include <_hopper.cuh>

constexpr int STEP = 64;  // of k: 128 bytes, one row of the swizzle
constexpr int ROW_BYTES = 2 * STEP;
constexpr int SLAB = 16;  // columns of D that one stmatrix and one TMA store move
constexpr int SLAB_BYTES = 64 * SLAB * 2;

// TMA cannot address ragged rows of C, which do not start on 16-byte boundaries.
enum Epilogue { TMA_STORE, RAGGED_STORE, SPLIT_SUM };

struct Origin {
  int row, col;
};

// Tiles are taken band by band, so that those of one wave share operands in L2.
template <int ROWS, int COLS>
struct Schedule {
  unsigned high, wide;    // a pair's tiles, down and across
  unsigned down, across;  // D's, in pairs
  unsigned band;
  Origin last;

  // TMA is slow to fill rows past an edge with zeros, so a last tile moves back inside. Results
  // that two tiles then share get the same bits from both.
  __device__ Origin origin(unsigned tile) const {
    unsigned first = tile / (band * down) * band, width = min(band, across - first);
    unsigned within = tile - first * down;
    unsigned row = within / width * high + blockIdx.x * (high - 1);
    unsigned col = (first + within % width) * wide + blockIdx.x * (wide - 1);
    return {int(min(row * ROWS, unsigned(last.row))), int(min(col * COLS, unsigned(last.col)))};
  }
};

// A warpgroup's finished tile. It waits in registers, rounded to 16 bits, and leaves a chunk at a
// time while the tensor cores work on the next tile.
template <typename T, int COLS, int CHUNK_SLABS, bool SWAPPED, bool RAGGED>
struct Result {
  static constexpr int SLABS = COLS / SLAB, CHUNKS = (SLABS + CHUNK_SLABS - 1) / CHUNK_SLABS;
  const TensorMap& map;
  unsigned short* c;
  int rows, cols;
  unsigned buffers;  // two chunks of shared memory, which take turns
  int group, warp;
  Origin at = {};
  int chunk = CHUNKS, turn = 0;
  unsigned pairs[COLS / 4];

  __device__ bool waiting() const { return chunk < CHUNKS; }

  __device__ void take(const float (&d)[COLS / 2]) {
#pragma unroll
    for (int i = 0; i < COLS / 4; ++i) pairs[i] = packed<T>(d[2 * i], d[2 * i + 1]);
    at.row += 64 * group, chunk = 0;
  }

  __device__ void store_chunk() {
    int lane = threadIdx.x % 32;
    unsigned buffer = buffers + turn * CHUNK_SLABS * SLAB_BYTES;
    if constexpr (!RAGGED) {
      if (warp == 0) tma_store_wait<1>();
      named_sync(1 + group, WARPGROUP);
    }
    unsigned mine = buffer + (SWAPPED
        ? swizzled<128>((lane % 8 + lane / 16 * 8) * 128 + warp * 32 + lane / 8 % 2 * 16)
        : swizzled<32>((warp * 16 + lane % 16) * 32 + lane / 16 * 16));
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {  // only constants can index registers
      if (slab / CHUNK_SLABS != chunk) continue;
      const unsigned* four = pairs + 4 * slab;
      unsigned to = mine + slab % CHUNK_SLABS * SLAB_BYTES;
      if constexpr (SWAPPED) store_transposed(to, four[0], four[1], four[2], four[3]);
      else store_matrices(to, four[0], four[1], four[2], four[3]);
    }
    if constexpr (!RAGGED) async_fence();
    named_sync(1 + group, WARPGROUP);

    int first = at.col + chunk * CHUNK_SLABS * SLAB;
    int slabs = min(CHUNK_SLABS, SLABS - chunk * CHUNK_SLABS);
    if constexpr (RAGGED) {
      int width = min(64, rows - at.row), count = min(slabs * SLAB, cols - first);
      auto* staged = static_cast<const char*>(__cvta_shared_to_generic(buffer));
      auto one = [&](int y, int x) -> unsigned {
        return *(const unsigned short*)(staged + swizzled(y * 128 + x * 2));
      };
      auto starts_mid_word = [&](int y) -> int { return (((first + y) & rows) ^ at.row) & 1; };
      unsigned short* corner = c + (long long)first * rows + at.row;
      // A warp writes the whole words of every fourth row of C, which all start alike.
      if (int x = 2 * lane + starts_mid_word(warp); x + 1 < width)
#pragma unroll 8
        for (int y = warp; y < count; y += 4)
          *(unsigned*)(corner + (long long)y * rows + x) = one(y, x) | one(y, x + 1) << 16;
      // Then two threads for each row write the half words at its ends.
      int y = warp * 16 + lane / 2, x = lane % 2 * (width - 1);
      if (y < count && width > 0 && (starts_mid_word(y) + lane % 2 * width) % 2)
        corner[(long long)y * rows + x] = one(y, x);
    } else if (warp == 0 && elected()) {
#pragma unroll 1
      for (int slab = 0; slab < slabs; ++slab) {
        int col = first + slab * SLAB;
        tma_store(map, buffer + slab * SLAB_BYTES, SWAPPED ? at.row : col, SWAPPED ? col : at.row);
      }
      tma_store_commit();
    }
    ++chunk, turn ^= 1;
  }

  __device__ void flush() {
    while (waiting()) store_chunk();
  }
};

// Adds up the parts of ITEMS vectors of four results, always in the same order. Many loads are on
// their way before the first is needed.
template <int ITEMS, typename Load>
__device__ void add_up(float4 (&sums)[ITEMS], int parts, Load load) {
  constexpr int AT_ONCE = ITEMS > 1 ? 4 : 8;
#pragma unroll 1
  for (int first = 0; first < parts; first += AT_ONCE) {
    float4 loaded[ITEMS * AT_ONCE];
#pragma unroll
    for (int i = 0; i < ITEMS * AT_ONCE; ++i) loaded[i] = load(i % ITEMS, first + i / ITEMS);
#pragma unroll
    for (int i = 0; i < ITEMS * AT_ONCE; ++i) {
      float4 &sum = sums[i % ITEMS], x = loaded[i];
      sum.x += x.x, sum.y += x.y, sum.z += x.z, sum.w += x.w;
    }
  }
}

template <typename T>
__device__ void store_four(float4 x, unsigned short* c, int m_index, int n_index, int n) {
  uint2 four = {packed<T>(x.x, x.y), packed<T>(x.z, x.w)};
  c += (long long)m_index * n + n_index;
  if (n % 4 == 0 && n_index < n) *reinterpret_cast<uint2*>(c) = four;
  else
#pragma unroll 1
    for (int i = 0; i < min(4, n - n_index); ++i) c[i] = (i < 2 ? four.x : four.y) >> i % 2 * 16;
}

// A block of a split lays its fp32 sums in shared memory, as they lie in C. If the parts are one
// cluster, each block then adds up a share of the tile, straight from the others' shared memory.
// Otherwise they go to `partial`, for add_parts_kernel.
template <typename T, int ROWS, int COLS>
__device__ void merge(const float (&d)[COLS / 2], float* sums, unsigned short* c, float* partial,
                      Origin at, int n, int m) {
  constexpr int THREADS = 2 * ROWS, PITCH = ROWS + 4;  // which spreads a warp over all the banks
  int thread = threadIdx.x - WARPGROUP, lane = thread % 32, height = min(COLS, m - at.col);
  named_sync(1, THREADS);  // the sums overwrite operands that every warpgroup reads
  float* mine = sums + lane % 4 * 2 * PITCH + thread / 32 * 16 + lane / 4;
#pragma unroll
  for (int i = 0; i < COLS / 2; ++i) mine[(i / 4 * 8 + i % 2) * PITCH + i / 2 % 2 * 8] = d[i];

  if (partial) {
    async_fence();
    named_sync(1, THREADS);
    int pitch = (n + 7) / 8 * 8;
    partial += ((long long)blockIdx.y * m + at.col) * pitch + at.row;
    int warp = warp_index() - 4;
    if (!elected()) return;
    for (int y = warp; y < height; y += THREADS / 32)
      bulk_store(partial + (long long)y * pitch, shared_address(sums + y * PITCH),
                 4 * min(ROWS, pitch - at.row));
    tma_store_commit();
    tma_store_wait<0>();
    return;
  }
  cluster_arrive();
  cluster_wait();
  constexpr int ITEMS = COLS >= 128 ? 4 : COLS >= 64 ? 2 : 1, DOWN = THREADS / (ROWS / 4);
  int x = thread % (ROWS / 4) * 4, stride = gridDim.y * DOWN;
#pragma unroll 1
  for (int y = blockIdx.y * DOWN + thread / (ROWS / 4); y < height; y += ITEMS * stride) {
    float4 four[ITEMS] = {};
    add_up(four, gridDim.y, [&](int item, int part) {
      unsigned address = shared_address(sums + (y + item * stride) * PITCH + x);
      return load_from_block(address, part * gridDim.x + blockIdx.x,
                             part < gridDim.y && y + item * stride < height);
    });
#pragma unroll
    for (int item = 0; item < ITEMS; ++item)
      if (int row = y + item * stride; row < height)
        store_four<T>(four[item], c, at.col + row, at.row + x, n);
  }
}

template <typename T>
__global__ void add_parts_kernel(const float4* partial, unsigned short* c, long long m, long long n,
                                 long long parts) {
  unsigned across = (n + 7) / 8 * 2, i = blockIdx.x * blockDim.x + threadIdx.x;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (i >= m * across) return;
  float4 four[1] = {};
  add_up(four, parts, [&](int, int part) {
    return part < parts ? __ldcg(partial + part * m * across + i) : float4{};
  });
  store_four<T>(four[0], c, i / across, i % across * 4, n);
}

template <typename T, int ROWS, int COLS, int STAGES, int RESIDENT, bool SWAPPED, Major X_MAJOR,
          Epilogue EPILOGUE>
__global__ __launch_bounds__(WARPGROUP + 2 * ROWS, RESIDENT) void matmul_kernel(
    const __grid_constant__ TensorMap x_map, const __grid_constant__ TensorMap y_map,
    const __grid_constant__ TensorMap c_map, unsigned short* c, float* partial, long long rows,
    long long cols, long long k, long long part_steps, long long step_bytes, long long high,
    long long wide, long long down, long long across, long long band, long long last_row,
    long long last_col) {
  static_assert(SWAPPED || (X_MAJOR == K_MAJOR && EPILOGUE == TMA_STORE));
  constexpr bool SPLIT = EPILOGUE == SPLIT_SUM;
  constexpr int GROUPS = ROWS / 64, CHUNK_SLABS = GROUPS > 2 || COLS <= 64 ? 2 : 4;
  constexpr int X_BYTES = ROWS * ROW_BYTES, STAGE_BYTES = X_BYTES + COLS * ROW_BYTES;
  constexpr int BUFFER_BYTES = SPLIT ? 0 : 2 * CHUNK_SLABS * SLAB_BYTES;
  constexpr bool MOVES_REGISTERS = GROUPS > 1 && ROWS * COLS > 128 * 128;

  extern __shared__ __align__(1024) float shared[];
  unsigned ring = shared_address(shared), buffers = ring + STAGES * STAGE_BYTES;
  unsigned full = buffers + GROUPS * BUFFER_BYTES, empty = full + 8 * STAGES;

  Schedule<ROWS, COLS> schedule = {unsigned(high),   unsigned(wide), unsigned(down),
                                   unsigned(across), unsigned(band), {int(last_row), int(last_col)}};
  unsigned tiles = schedule.down * schedule.across, first_rank = cluster_rank() - blockIdx.x;
  int first_step = blockIdx.y * int(part_steps);
  int steps = min(int(part_steps), (int(k) + STEP - 1) / STEP - first_step);
  bool paired = gridDim.x > 1, merges_in_cluster = SPLIT && !partial;

  int warp = warp_index(), lane = threadIdx.x % 32;
  if (threadIdx.x == 2 * 32) {
    prefetch_map(x_map), prefetch_map(y_map);
    if (EPILOGUE == TMA_STORE) prefetch_map(c_map);
  }
  if (warp == 1 && lane < STAGES) {
    barrier_init(full + 8 * lane, 1);
    barrier_init(empty + 8 * lane, 4 * GROUPS * gridDim.x);  // every warp that reads its loads
    barrier_init_fence();
  }
  Origin origin = schedule.origin(blockIdx.z);
  if (paired) cluster_arrive_relaxed();
  __syncthreads();
  if (paired) cluster_wait();

  Ring<STAGES> at;
  if (warp < 4) {
    if constexpr (MOVES_REGISTERS) release_registers<GROUPS == 2 ? 40 : 32>();
    if (warp == 0 && elected()) {
      // A pair side by side shares X, and one above the other shares Y.
      bool shares_x = schedule.wide > 1, shares_y = schedule.high > 1;
      int x_half = shares_x * blockIdx.x * (X_MAJOR == K_MAJOR ? ROWS : STEP) / 2;
      int y_half = shares_y * blockIdx.x * COLS / 2;
      auto load = [&](const TensorMap& map, int offset, int x, int y, bool for_both) {
        unsigned to = ring + at.stage * STAGE_BYTES + offset, barrier = full + 8 * at.stage;
        if (for_both) tma_multicast(to, map, barrier, x, y, 3 << first_rank);
        else tma_load(to, map, barrier, x, y);
      };
      wait_for_previous_kernel();  // every access to A, B and C follows from this thread's loads
      let_next_kernel_start();
      for (unsigned tile = blockIdx.z;;) {
#pragma unroll 1
        for (int step = first_step; step < first_step + steps; ++step, at.advance()) {
          barrier_wait(empty + 8 * at.stage, at.parity ^ 1);
          barrier_arrive_expecting(full + 8 * at.stage, step_bytes);
          int depth = step * STEP;
          if constexpr (X_MAJOR == K_MAJOR)
            load(x_map, x_half * ROW_BYTES, depth, origin.row + x_half, shares_x);
          else
            for (int row = 0; row < ROWS; row += 64)
              load(x_map, (row + x_half) * ROW_BYTES, origin.row + row, depth + x_half, shares_x);
          load(y_map, X_BYTES + y_half * ROW_BYTES, depth, origin.col + y_half, shares_y);
        }
        if (SPLIT || (tile += gridDim.z) >= tiles) break;
        origin = schedule.origin(tile);
      }
    }
    __syncwarp();
    if (merges_in_cluster) cluster_arrive_relaxed(), cluster_wait();
  } else {
    if constexpr (MOVES_REGISTERS) claim_registers<GROUPS == 2 ? 232 : 160>();
    int group = warp / 4 - 1;
    Result<T, COLS, CHUNK_SLABS, SWAPPED, EPILOGUE == RAGGED_STORE> result = {
        c_map, c, int(rows), int(cols), buffers + group * BUFFER_BYTES, group, warp % 4};
    auto release = [&](unsigned stage) {
      if (lane < gridDim.x) barrier_arrive(empty + 8 * stage, first_rank + lane);
    };
    float d[COLS / 2];
#if __CUDACC_VER_MAJOR__ < 13  // whose ptxas otherwise waits after every wgmma
#pragma unroll
    for (float& each : d) each = 0;
    pin(d);
#endif
    for (unsigned tile = blockIdx.z;;) {
      unsigned previous = 0;
#pragma unroll 1
      for (int step = 0; step < steps; ++step, previous = at.stage, at.advance()) {
        unsigned stage = ring + at.stage * STAGE_BYTES;
        auto x = descriptor(stage + group * 64 * ROW_BYTES), y = descriptor(stage + X_BYTES);
        barrier_wait(full + 8 * at.stage, at.parity);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < STEP / 16; ++i)
          wgmma<T, X_MAJOR, K_MAJOR>(d, x + i * (X_MAJOR == K_MAJOR ? 2 : ROW_BYTES), y + 2 * i,
                                     step + i > 0);
        wgmma_commit();
        wgmma_wait<1>();  // for the step before, while this one keeps the tensor cores busy
        if (step > 0) release(previous);
        if (!SPLIT && result.waiting()) result.store_chunk();
      }
      if constexpr (!SPLIT) result.flush(), result.at = schedule.origin(tile);
      wgmma_wait<0>();
      pin(d);
      if constexpr (SPLIT) break;  // a block of a split has one tile
      release(previous);
      result.take(d);
      if ((tile += gridDim.z) >= tiles) break;
    }
    if constexpr (SPLIT) merge<T, ROWS, COLS>(d, shared, c, partial, origin, rows, cols);
    else result.flush(), tma_store_wait<0>();
  }
  // A block's shared memory must outlast the other blocks' use of it.
  if (paired || merges_in_cluster) cluster_arrive_relaxed(), cluster_wait();
}
