// Three ways of reading memory: again and again, one link after another, and with a stride.
// _memory.py launches them, and _thread_shapes.py repeats these sizes for the cost models.

constexpr int LOADS_IN_FLIGHT = 8;
constexpr int KEPT_EVERY = 251;
constexpr int NODE_BYTES = 128;
constexpr int SHARED_BYTES = 32 * 1024;

using Address = unsigned long long;

// Bandwidth. Each block reads the next piece of the array, wrapping at its end. Blocks start in
// order, so a byte is wanted again one pass later. Blocks that stayed for many passes would drift
// apart, and find in L2 what others had just fetched. `__ldcg` skips L1.
__global__ void reread_kernel(const float4* x, float* sums, long long vectors) {
  unsigned end = vectors;
  unsigned at = (blockIdx.x * (Address)blockDim.x * LOADS_IN_FLIGHT + threadIdx.x) % end;
  float4 loaded[LOADS_IN_FLIGHT];
#pragma unroll
  for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
    loaded[i] = __ldcg(x + at);
    at += blockDim.x;
    if (at >= end) at -= end;
  }
  float sum = 0;
#pragma unroll
  for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
    sum += (loaded[i].x + loaded[i].y) + (loaded[i].z + loaded[i].w);
  }
  // More sums would crowd L2. None is NaN, but the compiler cannot know that, and keeps the loads.
  if (blockIdx.x % KEPT_EVERY == 0 || sum != sum) {
    sums[blockIdx.x / KEPT_EVERY * blockDim.x + threadIdx.x] = sum;
  }
}

template <bool SKIP_L1>
__device__ Address follow(Address node) {
  return SKIP_L1 ? __ldcg((const Address*)node) : __ldca((const Address*)node);
}

// Latency. Each node holds the address of the next, so one thread has one load in flight.
// A launch goes on from `position`, where the last one stopped: a long chain never repeats early.
// `out` receives the first node, the last, and the cycles between them.
template <bool SKIP_L1>
__global__ void chase_kernel(const char* chain, Address* position, Address* out,
                             long long warm_nodes, long long hops) {
  Address seen = 0;  // a launch starts with an empty L1, so the whole block fills the caches first
  for (long long i = threadIdx.x; i < warm_nodes; i += blockDim.x) {
    seen |= follow<SKIP_L1>((Address)(chain + i * NODE_BYTES));
  }
  if (seen & 1) out[2] = 0;  // never, but the compiler cannot know that, and keeps the loads
  __syncthreads();
  if (threadIdx.x != 0) return;

  Address node = out[0] = *position;
  long long started = clock64();
#pragma unroll 16
  for (int hop = 0; hop < (int)hops; ++hop) node = follow<SKIP_L1>(node);
  out[2] = clock64() - started;
  out[1] = *position = node;
}

// The same chain, copied into shared memory as offsets.
__global__ void chase_shared_kernel(const char* chain, Address* position, Address* out,
                                    long long nodes, long long hops) {
  __shared__ unsigned copy[SHARED_BYTES / sizeof(unsigned)];
  for (int i = threadIdx.x; i < nodes; i += blockDim.x) {
    copy[i * NODE_BYTES / sizeof(unsigned)] =
        *(const Address*)(chain + i * NODE_BYTES) - (Address)chain;
  }
  __syncthreads();
  if (threadIdx.x != 0) return;

  out[0] = *position;
  unsigned offset = *position - (Address)chain;
  long long started = clock64();
#pragma unroll 16
  for (int hop = 0; hop < (int)hops; ++hop) {
    offset = *(volatile unsigned*)((char*)copy + offset);
  }
  out[2] = clock64() - started;
  out[1] = *position = (Address)chain + offset;
}

// Coalescing. Neighbouring threads read elements that lie `stride` apart.
__global__ void strided_kernel(const float* __restrict__ x, float* __restrict__ sums,
                               long long count, long long stride) {
  long long first = blockIdx.x * (long long)blockDim.x * LOADS_IN_FLIGHT + threadIdx.x;
  float loaded[LOADS_IN_FLIGHT], sum = 0;
#pragma unroll
  for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
    long long element = first + i * blockDim.x;
    loaded[i] = element < count ? x[element * stride] : 0;
  }
#pragma unroll
  for (int i = 0; i < LOADS_IN_FLIGHT; ++i) sum += loaded[i];
  sums[blockIdx.x * (long long)blockDim.x + threadIdx.x] = sum;
}
