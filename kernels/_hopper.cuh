// Hopper's asynchronous machinery, one PTX instruction to a function: barriers in shared memory,
// the tensor memory accelerator (TMA), clusters of blocks, and overlap with the kernel before.
//
// Shared memory is named by 32-bit addresses, as PTX names it.
#pragma once

#include <_wgmma.cuh>

constexpr int WARPGROUP = 128;  // threads

__device__ inline unsigned shared_address(const void* pointer) {
  return unsigned(__cvta_generic_to_shared(pointer));
}

// The shuffle tells the compiler that a whole warp agrees, so it can use uniform registers.
__device__ inline int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// True in one thread of a warp, all of whose threads must ask.
__device__ inline bool elected() {
  unsigned chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// A warpgroup's registers for each thread: a multiple of 8, from 24 to 256.
template <int COUNT>
__device__ inline void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
__device__ inline void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Named barriers, 1 to 15, for some of a block's warps. __syncthreads has number 0.
__device__ inline void named_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
__device__ inline void named_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// ---- Clusters: blocks that run at the same time, and can reach each other's shared memory.

__device__ inline unsigned cluster_rank() {
  unsigned rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}
__device__ inline unsigned in_block(unsigned address, unsigned rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}
// Zeros unless `wanted`. A branch around each load would keep several from overlapping.
__device__ inline float4 load_from_block(unsigned address, unsigned rank, bool wanted = true) {
  float4 x = {};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0;\n"
               "@p ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4]; }"
               : "+f"(x.x), "+f"(x.y), "+f"(x.z), "+f"(x.w)
               : "r"(in_block(address, rank)), "r"(int(wanted)));
  return x;
}
// Of every thread that has not exited. The relaxed arrival does not wait for earlier writes.
__device__ inline void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
__device__ inline void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// ---- mbarriers, of 8 bytes. A phase ends when all its arrivals and expected bytes have come.

__device__ inline void barrier_init(unsigned barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
// After the last barrier_init, and before the block or the cluster synchronises.
__device__ inline void barrier_init_fence() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}
__device__ inline void barrier_arrive(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
__device__ inline void barrier_arrive(unsigned barrier, unsigned rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, rank))
               : "memory");
}
__device__ inline void barrier_arrive_expecting(unsigned barrier, unsigned bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}
// Until the phase of this parity has ended. On a new barrier, parity 1 passes at once.
__device__ inline void barrier_wait(unsigned barrier, unsigned parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(barrier), "r"(parity)
      : "memory");
}

// A place in a ring of buffers, with the parity of the lap.
template <int STAGES>
struct Ring {
  unsigned stage = 0, parity = 0;
  __device__ void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

// ---- TMA. One thread asks for a whole box. Coordinates count elements, innermost first.

// _nvrtc.TensorMap, which a kernel takes as `const __grid_constant__ TensorMap`.
struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

constexpr unsigned long long EVICT_NORMAL = 0x1000000000000000;  // L2's usual policy, as a hint

__device__ inline void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Into L2 only.
__device__ inline void tma_prefetch(const TensorMap& map, int x, int y) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(x),
               "r"(y));
}

#define TMA_LOAD(DIMENSIONS) \
  "cp.async.bulk" DIMENSIONS ".shared::cluster.global.mbarrier::complete_tx::bytes"

// Plain bytes, in multiples of 16.
__device__ inline void bulk_load(unsigned to, const void* from, unsigned bytes, unsigned barrier) {
  asm volatile(TMA_LOAD("") ".L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(to), "l"(from),
               "r"(bytes), "r"(barrier), "l"(EVICT_NORMAL)
               : "memory");
}
__device__ inline void tma_load(unsigned to, const TensorMap& map, unsigned barrier, int x, int y) {
  asm volatile(TMA_LOAD(".tensor.2d") ".L2::cache_hint [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(to),
               "l"(&map), "r"(barrier), "r"(x), "r"(y), "l"(EVICT_NORMAL)
               : "memory");
}
__device__ inline void tma_load(unsigned to, const TensorMap& map, unsigned barrier, int x, int y,
                                int z, int w) {
  asm volatile(TMA_LOAD(".tensor.4d") " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to), "l"(&map),
               "r"(barrier), "r"(x), "r"(y), "r"(z), "r"(w)
               : "memory");
}
// To the same address, and the same barrier, in each block whose bit is set in `ranks`.
__device__ inline void tma_multicast(unsigned to, const TensorMap& map, unsigned barrier, int x,
                                     int y, unsigned short ranks) {
  asm volatile(TMA_LOAD(".tensor.2d") ".multicast::cluster [%0], [%1, {%3, %4}], [%2], %5;"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(x), "r"(y), "h"(ranks)
               : "memory");
}

// In each thread that wrote shared memory for TMA or wgmma to read, before they synchronise.
__device__ inline void async_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void tma_store(const TensorMap& map, unsigned from, int x, int y) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
               ::"l"(&map), "r"(from), "r"(x), "r"(y)
               : "memory");
}
__device__ inline void bulk_store(void* to, unsigned from, unsigned bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from),
               "r"(bytes)
               : "memory");
}
__device__ inline void tma_store_commit() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}
template <int PENDING>  // of this thread's committed groups, that may still read shared memory
__device__ inline void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// ---- Results, on their way from registers to TMA.

template <typename T>
__device__ inline unsigned packed(float low, float high) {
  unsigned pair;
  if constexpr (IS_BF16<T>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Eight of the sixteen 16-bit numbers in a and b, past the first `skipped`, which is below 8.
__device__ inline uint4 shifted(uint4 a, uint4 b, unsigned skipped) {
  unsigned words[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};  // only constants can index these
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = skipped & 4 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = skipped & 2 ? words[i + 1] : words[i];
  auto pair = [&](int i) { return __funnelshift_r(words[i], words[i + 1], skipped % 2 * 16); };
  return {pair(0), pair(1), pair(2), pair(3)};
}

// Where TMA's swizzle puts the byte at `offset` in a box: it spreads a column over the banks.
template <int SWIZZLE = 128>
__device__ inline unsigned swizzled(unsigned offset) {
  return offset ^ (offset >> 3 & (SWIZZLE - 16));
}

// Four 8×8 matrices of 16-bit numbers. Lane l gives the address of row l % 8 of matrix l / 8.
__device__ inline void store_matrices(unsigned row, unsigned a, unsigned b, unsigned c, unsigned d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(a), "r"(b), "r"(c), "r"(d)
               : "memory");
}
__device__ inline void store_transposed(unsigned row, unsigned a, unsigned b, unsigned c,
                                        unsigned d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(a), "r"(b), "r"(c), "r"(d)
               : "memory");
}

// ---- Programmatic dependent launch: see _nvrtc.launch.

__device__ inline void wait_for_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}
__device__ inline void let_next_kernel_start() {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

// Safe before wait_for_previous_kernel: L2 stays right even if that kernel then writes there.
__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}
