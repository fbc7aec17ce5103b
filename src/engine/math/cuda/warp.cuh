// What the kernels of `Math` share. `math/mod.rs` says what each of them computes.

// A kernel's first argument is how many threads have work.
#define KERNEL(name, ...) extern "C" __global__ void __launch_bounds__(THREADS) name(u64 threads, __VA_ARGS__)
#define THREAD_OR_RETURN(index) \
  u64 index = u64(blockIdx.x) * THREADS + threadIdx.x; \
  if (index >= threads) return

constexpr int WARPS = THREADS / 32;
constexpr float LOWEST = -3.4028235e38f;

struct Sum {
  template <typename T> DEVICE T operator()(T a, T b) const { return a + b; }
};
struct Max {
  template <typename T> DEVICE T operator()(T a, T b) const { return max(a, b); }
};

template <typename T, typename Combine> DEVICE T across_warp(T value, Combine combine) {
  for (int distance = 16; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(FULL_WARP, value, distance));
  }
  return value;
}

// The sum over `team` neighbouring lanes, which is a power of two.
DEVICE float across_team(float value, u32 team) {
  for (u32 distance = team / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(FULL_WARP, value, distance);
  return value;
}

template <typename T, typename Combine> DEVICE T across_block(T value, Combine combine) {
  __shared__ T by_warp[WARPS];
  value = across_warp(value, combine);
  __syncthreads();
  by_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = by_warp[0];
  for (int warp = 1; warp < WARPS; warp++) value = combine(value, by_warp[warp]);
  return value;
}
