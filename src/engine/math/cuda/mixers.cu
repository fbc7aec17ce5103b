// Kernels that mix the tokens of a sequence.

// A warp for each head of each row, with `window` floats of shared memory. `sinks` may be null.
KERNEL(attend, const float* queries, const float* keys, const float* values, const float* sinks, float* output,
       u32 sequences, u32 first_position, u32 heads, u32 key_heads, u32 head_dim, u32 value_dim, u32 window, float scale) {
  extern __shared__ float all_weights[];
  THREAD_OR_RETURN(index);
  u32 lane = index % 32;
  u32 row = index / 32 / heads;
  u32 head = index / 32 % heads;
  u32 end = first_position + row / sequences + 1;
  u32 seen = min(end, window);
  u64 stride = u64(sequences) * key_heads;
  u64 start = (end - seen) * stride + u64(row % sequences) * key_heads + head / (heads / key_heads);
  const float2* query = (const float2*)(queries + index / 32 * head_dim);
  float* weights = all_weights + threadIdx.x / 32 * window;
  float top = sinks ? sinks[head] : LOWEST;
  // Eight lanes share a key, so that their loads are neighbours.
  for (u32 first = 0; first < seen; first += 4) {
    u32 position = min(first + lane / 8, seen - 1);
    const float2* key = (const float2*)(keys + (start + position * stride) * head_dim);
    float sum = 0.0f;
#pragma unroll 4
    for (u32 i = lane % 8; i < head_dim / 2; i += 8) {
      float2 a = __ldg(query + i);
      float2 b = __ldg(key + i);
      sum = fmaf(a.x, b.x, fmaf(a.y, b.y, sum));
    }
    for (int distance = 4; distance > 0; distance /= 2) sum += __shfl_xor_sync(FULL_WARP, sum, distance);
    weights[position] = sum *= scale;
    top = fmaxf(top, sum);
  }
  top = across_warp(top, Max());
  __syncwarp();
  float total = 0.0f;
  for (u32 position = lane; position < seen; position += 32) {
    total += weights[position] = expf(weights[position] - top);
  }
  total = across_warp(total, Sum()) + (sinks ? expf(sinks[head] - top) : 0.0f);
  __syncwarp();
  for (u32 i = lane; i < value_dim / 2; i += 32) {
    float2 sum = {};
#pragma unroll 8
    for (u32 position = 0; position < seen; position++) {
      float2 value = __ldg((const float2*)(values + (start + position * stride) * value_dim) + i);
      sum = {fmaf(weights[position], value.x, sum.x), fmaf(weights[position], value.y, sum.y)};
    }
    ((float2*)(output + index / 32 * value_dim))[i] = {sum.x / total, sum.y / total};
  }
}

KERNEL(convolve, const float* values, u64 cols, const float* taps, u32 count, u64 spacing, float* output) {
  THREAD_OR_RETURN(index);
  float sum = 0.0f;
  for (u32 tap = 0; tap < count; tap++) sum += values[index + tap * spacing * cols] * taps[index % cols * count + tap];
  output[index] = sum;
}

// A thread for each column of each state's matrix. A slot is one head of one token. `rates` may be null.
KERNEL(scan, const float* queries, const float* keys, const float* values, const float* decays, const float* rates,
       float* states, float* output, u64 slots, u32 sharing, u32 key_dim, u32 value_dim) {
  THREAD_OR_RETURN(index);
  u32 column = index % value_dim;
  float* state = states + index / value_dim * key_dim * value_dim + column;
  for (u64 slot = index / value_dim; slot < slots; slot += threads / value_dim) {
    const float* query = queries + slot / sharing * key_dim;
    const float* key = keys + slot / sharing * key_dim;
    float decay = decays[slot];
    float update = values[slot * value_dim + column];
    if (rates) {
      float known = 0.0f;
      for (u32 i = 0; i < key_dim; i++) known = fmaf(key[i], state[i * value_dim], known);
      update = rates[slot] * (update - decay * known);
    }
    float sum = 0.0f;
    for (u32 i = 0; i < key_dim; i++) {
      float entry = fmaf(key[i], update, decay * state[i * value_dim]);
      state[i * value_dim] = entry;
      sum = fmaf(query[i], entry, sum);
    }
    output[slot * value_dim + column] = sum;
  }
}
