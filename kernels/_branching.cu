// Every thread takes one of several equally long paths. Which threads share a path is all that
// changes: a warp whose threads disagree runs their paths one after another.

constexpr int PATHS = 32;

// Each path is a function of its own. Inlined, they could be merged into one loop with a choice of
// constants, and nothing would diverge.
template <int PATH>
__device__ __noinline__ float walk(float x, int steps) {
#pragma unroll 32
  for (int step = 0; step < steps; ++step) x = x * (1 - (PATH + 1) / 256.0f) + 1;
  return x;
}

template <int FIRST, int COUNT>
__device__ float choose(int path, float x, int steps) {
  if constexpr (COUNT == 1) {
    return walk<FIRST>(x, steps);
  } else if (path < FIRST + COUNT / 2) {
    return choose<FIRST, COUNT / 2>(path, x, steps);
  } else {
    return choose<FIRST + COUNT / 2, COUNT / 2>(path, x, steps);
  }
}

// Runs of `together` neighbouring threads share a path.
__global__ void branching_kernel(const float* __restrict__ x, float* __restrict__ y,
                                 long long count, long long branches, long long together,
                                 long long steps) {
  unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
  int path = thread / (unsigned)together % (unsigned)branches;
  if (thread < count) y[thread] = choose<0, PATHS>(path, x[thread], steps);
}
