// Dense algebra but for the products, which cuBLAS makes. `kernels/math.rs` says what each does.
//
// All kernels take the same arguments. The comment on each names its sizes and then its buffers.

struct Call {
  // Threads from this number on have nothing to do.
  u64 threads;
  u64 sizes[5];
  float number;
  void* buffers[8];

  template <typename T = float> DEVICE T* at(int index) const { return (T*)buffers[index]; }
};

struct Score {
  float divergence, agreement, surprise[2];
};

#define KERNEL(name) extern "C" __global__ void __launch_bounds__(THREADS) name(const Call call)
#define THREAD_OR_RETURN(index) \
  u64 index = u64(blockIdx.x) * THREADS + threadIdx.x; \
  if (index >= call.threads) return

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

// Whether BF16 and not F16, first output; halves, floats.
KERNEL(widen_halves) {
  THREAD_OR_RETURN(index);
  u16 bits = call.at<u16>(0)[index];
  call.at(1)[call.sizes[1] + index] = call.sizes[0] ? widen<Float::Bf16>(bits) : widen<Float::F16>(bits);
}

// Columns; matrix, rows to take, output.
KERNEL(select_rows) {
  THREAD_OR_RETURN(index);
  u64 cols = call.sizes[0];
  call.at(2)[index] = call.at(0)[call.at<u32>(1)[index / cols] * cols + index % cols];
}

// The other's length; sum, other.
KERNEL(add) {
  THREAD_OR_RETURN(index);
  call.at(0)[index] += call.at(1)[index % call.sizes[0]];
}

// Gates, values.
KERNEL(gate) {
  THREAD_OR_RETURN(index);
  float gate = call.at(0)[index];
  call.at(0)[index] = gate / (1.0f + expf(-gate)) * call.at(1)[index];
}

// A warp for each run. Its length; values, gains, output.
KERNEL(normalize) {
  THREAD_OR_RETURN(index);
  u32 length = call.sizes[0];
  const float* run = call.at(0) + index / 32 * length;
  float* output = call.at(2) + index / 32 * length;
  float squares = 0.0f;
  for (u32 i = index % 32; i < length; i += 32) squares = fmaf(run[i], run[i], squares);
  float factor = 1.0f / sqrtf(across_warp(squares, Sum()) / length + call.number);
  for (u32 i = index % 32; i < length; i += 32) output[i] = run[i] * factor * call.at(1)[i];
}

// A thread for each pair. Values for each position, first position, head size; heads, turns.
KERNEL(rotate) {
  THREAD_OR_RETURN(index);
  u64 half = call.sizes[2] / 2, first = index / half * 2 * half + index % half;
  const float* turn = call.at(1) + (call.sizes[1] + first / call.sizes[0]) * 2 * half + index % half;
  float* pair = call.at(0) + first;
  float x = pair[0], y = pair[half];
  pair[0] = x * turn[0] - y * turn[half];
  pair[half] = y * turn[0] + x * turn[half];
}

// A warp for each head of each row. Sequences, first position, heads, key heads, head size; queries,
// keys, values, output.
KERNEL(attend) {
  __shared__ float all_weights[WARPS][MAX_POSITIONS];
  THREAD_OR_RETURN(index);
  u32 sequences = call.sizes[0], heads = call.sizes[2], key_heads = call.sizes[3], size = call.sizes[4];
  u32 lane = index % 32, row = index / 32 / heads, head = index / 32 % heads;
  u32 seen = call.sizes[1] + row / sequences + 1;
  u64 start = (u64(row % sequences) * key_heads + head / (heads / key_heads)) * size;
  u64 stride = u64(sequences) * key_heads * size;
  const float *query = call.at(0) + index / 32 * size, *keys = call.at(1) + start, *values = call.at(2) + start;
  float* weights = all_weights[threadIdx.x / 32];
  float top = LOWEST, total = 0.0f;
  // Eight lanes share a key, so that their loads are neighbours.
  for (u32 first = 0; first < seen; first += 4) {
    u32 position = min(first + lane / 8, seen - 1);
    const float2* key = (const float2*)(keys + position * stride);
    float sum = 0.0f;
#pragma unroll 4
    for (u32 i = lane % 8; i < size / 2; i += 8) {
      float2 a = __ldg((const float2*)query + i), b = __ldg(key + i);
      sum = fmaf(a.x, b.x, fmaf(a.y, b.y, sum));
    }
    for (int distance = 4; distance > 0; distance /= 2) sum += __shfl_xor_sync(FULL_WARP, sum, distance);
    weights[position] = sum *= call.number;
    top = fmaxf(top, sum);
  }
  top = across_warp(top, Max());
  __syncwarp();
  for (u32 position = lane; position < seen; position += 32) {
    total += weights[position] = expf(weights[position] - top);
  }
  total = across_warp(total, Sum());
  __syncwarp();
  for (u32 i = lane; i < size / 2; i += 32) {
    float2 sum = {};
#pragma unroll 8
    for (u32 position = 0; position < seen; position++) {
      float2 value = __ldg((const float2*)(values + position * stride) + i);
      sum = {fmaf(weights[position], value.x, sum.x), fmaf(weights[position], value.y, sum.y)};
    }
    ((float2*)(call.at(3) + index / 32 * size))[i] = {sum.x / total, sum.y / total};
  }
}

#define EACH_LOGIT _Pragma("unroll 8") for (u32 i = threadIdx.x; i < count; i += THREADS)

DEVICE float largest(const float* logits, u32 count) {
  float top = LOWEST;
  EACH_LOGIT top = fmaxf(top, logits[i]);
  return across_block(top, Max());
}

// A thread block for each row. Columns; logits, chances, tokens. The draw picks a thread, and then
// one of that thread's tokens.
KERNEL(draw) {
  __shared__ float shares[THREADS];
  u32 count = call.sizes[0];
  const float* logits = call.at(0) + u64(blockIdx.x) * count;
  float top = largest(logits, count), share = 0.0f;
  EACH_LOGIT share += expf(logits[i] - top);
  shares[threadIdx.x] = share;
  float rest = across_block(share, Sum()) * call.at(1)[blockIdx.x];
  if (threadIdx.x > 0) return;
  u32 token = 0;
  while (token + 1 < min(count, u32(THREADS)) && rest >= shares[token]) rest -= shares[token++];
  while (token + THREADS < count && (rest -= expf(logits[token] - top)) >= 0.0f) token += THREADS;
  call.at<u32>(2)[blockIdx.x] = token;
}

// A thread block for each row. Columns; the original's logits, the result's, next tokens, scores.
KERNEL(score) {
  u32 count = call.sizes[0];
  const float* logits[2] = {call.at(0) + u64(blockIdx.x) * count, call.at(1) + u64(blockIdx.x) * count};
  float tops[2] = {largest(logits[0], count), largest(logits[1], count)};
  double totals[2] = {}, gap = 0.0;
  // Counted from the end, so that the largest is the first.
  u32 favourites[2] = {};
  EACH_LOGIT {
    float shifted[2] = {logits[0][i] - tops[0], logits[1][i] - tops[1]};
    gap += double(expf(shifted[0])) * (shifted[0] - shifted[1]);
    for (int model = 0; model < 2; model++) {
      totals[model] += expf(shifted[model]);
      if (shifted[model] == 0.0f) favourites[model] = max(favourites[model], count - i);
    }
  }
  Score score;
  for (int model = 0; model < 2; model++) {
    totals[model] = across_block(totals[model], Sum());
    favourites[model] = across_block(favourites[model], Max());
    score.surprise[model] = float(log(totals[model])) + tops[model] - logits[model][call.at<u32>(2)[blockIdx.x]];
  }
  score.divergence = across_block(gap, Sum()) / totals[0] + log(totals[1] / totals[0]);
  score.agreement = favourites[0] == favourites[1];
  if (threadIdx.x == 0) call.at<Score>(3)[blockIdx.x] = score;
}

// Square, output.
KERNEL(diagonal) {
  THREAD_OR_RETURN(index);
  call.at(1)[index] = call.at(0)[index * (call.threads + 1)];
}

// Size; gram, order, diagonal, output.
KERNEL(reorder) {
  THREAD_OR_RETURN(index);
  u64 size = call.sizes[0], row = call.at<u32>(1)[index / size], col = call.at<u32>(1)[index % size];
  call.at(3)[index] = row == col ? call.at(2)[row] : call.at(0)[row * size + col];
}

// Mirrors `Grid::nearest`.
DEVICE u32 nearest_level(const float* levels, u32 count, float scaled) {
  u32 above = 1, last = count - 1;
  while (above < last) {
    u32 middle = (above + last) / 2;
    if (levels[middle] < scaled) above = middle + 1;
    else last = middle;
  }
  return above - (scaled - levels[above - 1] < levels[above] - scaled);
}

// A warp for each row rounds one block of columns. `cpu/math/feedback.rs` explains how. Columns, first
// place, group size, levels; weights, factor, order, lines, levels, pulls, errors, indices.
KERNEL(round_columns) {
  constexpr int HELD = FEEDBACK_COLUMNS / 32;
  THREAD_OR_RETURN(index);
  u32 cols = call.sizes[0], left = call.sizes[1], group = call.sizes[2], lane = index % 32;
  u64 row = index / 32;
  const float *factor = call.at(1), *levels = call.at(4);
  float pulls[HELD];
#pragma unroll
  for (int i = 0; i < HELD; i++) pulls[i] = call.at(5)[row * cols + min(left + 32 * i + lane, cols - 1)];
#pragma unroll
  for (int i = HELD - 1; i >= 0; i--) {
    u32 first = left + 32 * i;
    if (first >= cols) continue;
    u32 place = min(first + lane, cols - 1), col = call.at<u32>(2)[place], level = 0;
    float weight = call.at(0)[row * cols + col], error = 0.0f;
    float2 line = call.at<float2>(3)[row * ((cols + group - 1) / group) + col / group];
    float per_pivot = 1.0f / factor[u64(place) * (cols + 1)], per_step = line.x == 0.0f ? 0.0f : 1.0f / line.x;
    for (int turn = min(31u, cols - 1 - first); turn >= 0; turn--) {
      const float* ties = factor + u64(first + turn) * cols;
      float tied[HELD];
#pragma unroll
      for (int j = 0; j <= i; j++) tied[j] = __ldg(ties + min(left + 32 * j + lane, cols - 1));
      if (lane == turn) {
        level = nearest_level(levels, call.sizes[3], (weight + pulls[i] * per_pivot + line.y) * per_step);
        error = weight - (line.x * levels[level] - line.y);
      }
      // Lanes that have had their turn add what lies above the diagonal, and never look again.
      float passed = __shfl_sync(FULL_WARP, error, turn);
#pragma unroll
      for (int j = 0; j <= i; j++) pulls[j] = fmaf(passed, tied[j], pulls[j]);
    }
    if (first + lane < cols) {
      call.at(6)[row * FEEDBACK_COLUMNS + 32 * i + lane] = error;
      call.at<u8>(7)[row * cols + col] = level;
    }
  }
}
