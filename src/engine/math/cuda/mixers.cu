// Kernels that mix the tokens of a sequence.

// Attention for one position. A block for each head of each sequence, with `seen` floats of shared memory. `sinks` may be null.
KERNEL(attend_once, const float* queries, const float* keys, const float* values, const float* sinks,
       u32 sink_count, float* output, u32 sequences, u32 first_key, u32 heads, u32 key_heads, u32 head_dim, u32 value_dim,
       u32 seen, float scale) {
  extern __shared__ float weights[];
  __shared__ float2 sums[WARPS][32];
  u32 lane = threadIdx.x % 32;
  u32 warp = threadIdx.x / 32;
  u64 stride = u64(sequences) * key_heads;
  u64 start = first_key * stride + blockIdx.x / (heads / key_heads);
  const float2* query = (const float2*)(queries + u64(blockIdx.x) * head_dim);
  float sink = sinks ? sinks[blockIdx.x % sink_count] : LOWEST;
  float top = sink;
  // Eight lanes share a key, so that their loads are neighbours.
  for (u32 first = 0; first < seen; first += THREADS / 8) {
    u32 wanted = first + threadIdx.x / 8;
    const float2* key = (const float2*)(keys + (start + min(wanted, seen - 1) * stride) * head_dim);
    float sum = 0.0f;
#pragma unroll 4
    for (u32 i = lane % 8; i < head_dim / 2; i += 8) {
      float2 a = __ldg(query + i);
      float2 b = __ldg(key + i);
      sum = fmaf(a.x, b.x, fmaf(a.y, b.y, sum));
    }
    sum = across_team(sum, 8) * scale;
    if (lane % 8 == 0 && wanted < seen) weights[wanted] = sum;
    top = fmaxf(top, sum);
  }
  top = across_block(top, Max());
  float total = 0.0f;
  for (u32 position = threadIdx.x; position < seen; position += THREADS) {
    total += weights[position] = expf(weights[position] - top);
  }
  total = across_block(total, Sum()) + (sinks ? expf(sink - top) : 0.0f);
  for (u32 first = 0; first < value_dim / 2; first += 32) {
    u32 pair = min(first + lane, value_dim / 2 - 1);
    float2 sum = {};
#pragma unroll 8
    for (u32 position = warp; position < seen; position += WARPS) {
      float2 value = __ldg((const float2*)(values + (start + position * stride) * value_dim) + pair);
      sum = {fmaf(weights[position], value.x, sum.x), fmaf(weights[position], value.y, sum.y)};
    }
    sums[warp][lane] = sum;
    __syncthreads();
    if (warp == 0 && pair == first + lane) {
      for (int other = 1; other < WARPS; other++) sum = {sum.x + sums[other][lane].x, sum.y + sums[other][lane].y};
      ((float2*)(output + u64(blockIdx.x) * value_dim))[pair] = {sum.x / total, sum.y / total};
    }
    __syncthreads();
  }
}

// In the next two kernels, each of the `pairs` of a sequence and a key head has `positions` rows of scores, the first of
// which has `lead` keys before its own. They are of one among the `sharing` query heads of that key head. A slot is one
// query head of one token, and the first row's is `first_slot`.
DEVICE u64 slot_of(u32 row, u32 positions, u64 first_slot, u64 pairs, u32 sharing) {
  return first_slot + (row % positions * pairs + row / positions) * sharing;
}

// A thread for each score, which is still to be multiplied by `scale`.
KERNEL(add_distance_bias, float* scores, u32 cols, u32 positions, u32 lead, float scale, u64 first_slot, u64 pairs,
       u32 sharing, const float* mixes, const float* table, u32 extent, u32 rank) {
  THREAD_OR_RETURN(index);
  u32 row = index / cols;
  u32 key = index % cols;
  u32 own = lead + row % positions;
  if (key > own || own - key >= extent) return;
  const float* mix = mixes + slot_of(row, positions, first_slot, pairs, sharing) * rank;
  float bias = 0.0f;
  for (u32 i = 0; i < rank; i++) bias = fmaf(mix[i], table[u64(own - key) * rank + i], bias);
  scores[index] += bias / scale;
}

// A warp for each row of scores. `sinks` may be null.
KERNEL(causal_softmax, float* scores, u32 cols, u32 positions, u32 lead, float scale, u64 first_slot, u64 pairs,
       u32 sharing, u32 window, const float* sinks, u64 sink_count) {
  THREAD_OR_RETURN(index);
  u32 lane = index % 32;
  u32 row = index / 32;
  u32 end = lead + row % positions + 1;
  u32 first = end - min(end, window);
  float* own = scores + u64(row) * cols;
  float sink = sinks ? sinks[slot_of(row, positions, first_slot, pairs, sharing) % sink_count] : LOWEST;
  float top = sink;
#pragma unroll 4
  for (u32 i = first + lane; i < end; i += 32) top = fmaxf(top, own[i] * scale);
  top = across_warp(top, Max());
  float total = 0.0f;
#pragma unroll 4
  for (u32 i = first + lane; i < end; i += 32) total += expf(own[i] * scale - top);
  float share = 1.0f / (across_warp(total, Sum()) + (sinks ? expf(sink - top) : 0.0f));
  __syncwarp();
#pragma unroll 4
  for (u32 i = lane; i < cols; i += 32) own[i] = first <= i && i < end ? expf(own[i] * scale - top) * share : 0.0f;
}

KERNEL(convolve, const float* values, u64 cols, const float* taps, u32 count, u64 spacing, float* output) {
  THREAD_OR_RETURN(index);
  float sum = 0.0f;
  for (u32 tap = 0; tap < count; tap++) sum += values[index + tap * spacing * cols] * taps[index % cols * count + tap];
  output[index] = sum;
}

// What one thread of `scan` needs of a token.
struct Token {
  float query[SCAN_HELD], key[SCAN_HELD], decay[SCAN_HELD], value, rate;
};

// A team of lanes for each column of each state's matrix, which is stored column by column. A slot is one head of one
// token. `rates` may be null.
template <bool DECAYS_BY_KEY>
DEVICE void scan_column(u64 index, u64 threads, const float* queries, const float* keys, const float* values,
                        const float* decays, const float* rates, float* states, float* output, u32 slots, u32 sharing,
                        u32 key_dim, u32 value_dim, u32 team) {
  u32 member = index % team;
  u32 column = index / team % value_dim;
  u32 slot = index / team / value_dim;
  u32 step = threads / team / value_dim;
  float* stored = states + index / team * key_dim;
  auto own = [&](const float* vector, int i) { return member + i * team < key_dim ? vector[member + i * team] : 0.0f; };
  auto read = [&](u32 at) {
    Token token;
    u64 first = u64(at / sharing) * key_dim;
#pragma unroll
    for (int i = 0; i < SCAN_HELD; i++) {
      token.query[i] = own(queries + first, i);
      token.key[i] = own(keys + first, i);
      token.decay[i] = DECAYS_BY_KEY ? own(decays + u64(at) * key_dim, i) : decays[at];
    }
    token.value = values[u64(at) * value_dim + column];
    token.rate = rates ? rates[at] : 0.0f;
    return token;
  };
  float state[SCAN_HELD];
#pragma unroll
  for (int i = 0; i < SCAN_HELD; i++) state[i] = own(stored, i);
  // Each token is read a turn ahead, so that the recurrence never waits for memory.
  for (Token next = read(slot); slot < slots; slot += step) {
    Token token = next;
    if (slot + step < slots) next = read(slot + step);
    float update = token.value;
#pragma unroll
    for (int i = 0; i < SCAN_HELD; i++) state[i] *= token.decay[i];
    if (rates) {
      float known = 0.0f;
#pragma unroll
      for (int i = 0; i < SCAN_HELD; i++) known = fmaf(token.key[i], state[i], known);
      update = token.rate * (update - across_team(known, team));
    }
    float sum = 0.0f;
#pragma unroll
    for (int i = 0; i < SCAN_HELD; i++) {
      state[i] = fmaf(token.key[i], update, state[i]);
      sum = fmaf(token.query[i], state[i], sum);
    }
    sum = across_team(sum, team);
    if (member == 0) output[u64(slot) * value_dim + column] = sum;
  }
#pragma unroll
  for (int i = 0; i < SCAN_HELD; i++) {
    if (member + i * team < key_dim) stored[member + i * team] = state[i];
  }
}

// These are two kernels, so that one decay for all keys takes only one register.
#define SCAN(name, decays_by_key)                                                                                        \
  KERNEL(name, const float* queries, const float* keys, const float* values, const float* decays, const float* rates,   \
         float* states, float* output, u32 slots, u32 sharing, u32 key_dim, u32 value_dim, u32 team) {                  \
    THREAD_OR_RETURN(index);                                                                                            \
    scan_column<decays_by_key>(index, threads, queries, keys, values, decays, rates, states, output, slots, sharing,    \
                               key_dim, value_dim, team);                                                               \
  }
SCAN(scan, false)
SCAN(scan_by_key, true)
