// What the kernels of `Math` share. `math/mod.rs` says what each of them computes.

// A kernel's first argument is how many threads have work.
#define KERNEL(name, ...) extern "C" __global__ void __launch_bounds__(THREADS) name(u64 threads, __VA_ARGS__)
#define THREAD_OR_RETURN(index) \
  u64 index = u64(blockIdx.x) * THREADS + threadIdx.x; \
  if (index >= threads) return

constexpr int WARPS = THREADS / 32;
constexpr float LOWEST = -3.4028235e38f;

// Neighbours that are loaded and stored at once.
struct alignas(16) Values {
  float at[VALUES_PER_THREAD];
};

// Those from `first` on, which is a multiple of their number, with zeros past `length`.
DEVICE Values load_values(const float* floats, u64 first, u64 length) {
  if (first + VALUES_PER_THREAD <= length) return *(const Values*)(floats + first);
  Values values;
#pragma unroll
  for (int i = 0; i < VALUES_PER_THREAD; i++) values.at[i] = first + i < length ? floats[first + i] : 0.0f;
  return values;
}

DEVICE void store_values(float* floats, u64 first, u64 length, const Values& values) {
  if (first + VALUES_PER_THREAD <= length) {
    *(Values*)(floats + first) = values;
    return;
  }
#pragma unroll
  for (int i = 0; i < VALUES_PER_THREAD; i++) {
    if (first + i < length) floats[first + i] = values.at[i];
  }
}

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

// The sum over a `team` that is one or the other.
DEVICE float across_warp_or_block(float value, u32 team) {
  return team == THREADS ? across_block(value, Sum()) : across_warp(value, Sum());
}
