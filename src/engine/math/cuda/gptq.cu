// GPTQ. `cpu/gptq.rs` explains the method.

KERNEL(diagonal, const float* square, float* output) {
  THREAD_OR_RETURN(index);
  output[index] = square[index * (threads + 1)];
}

KERNEL(reorder, const float* hessian, u64 size, const u32* order, const float* diagonal, float* output) {
  THREAD_OR_RETURN(index);
  u64 row = order[index / size];
  u64 col = order[index % size];
  output[index] = row == col ? diagonal[row] : hessian[max(row, col) * size + min(row, col)];
}

// A warp for each row rounds the block of columns that starts at the place `left` in `order`, a tile of 32 at a time.
// Each column waits for the one before it, so the way from one to the next is kept short: nothing is read from global
// memory, and the lanes find the nearest level together, each comparing with `BORDERS` of the midpoints between levels.
template <int BORDERS>
DEVICE void round_block(u64 threads, const float* weights, u32 cols, const float* factor, const u32* order, u32 left,
                        const float2* lines, u32 group, const float* all_levels, u32 level_count, const float* all_pulls,
                        float* errors, u8* indices, float* values) {
  constexpr int TILES = GPTQ_BLOCK / 32;
  __shared__ float levels[256];
  // For each column of a warp's tile: its weight, and its group's step and offset.
  __shared__ float4 columns[WARPS][32];
  for (u32 i = threadIdx.x; i < level_count; i += THREADS) levels[i] = all_levels[i];
  __syncthreads();
  THREAD_OR_RETURN(index);
  u32 lane = index % 32;
  u64 row = index / 32;
  float borders[BORDERS];
#pragma unroll
  for (int i = 0; i < BORDERS; i++) {
    u32 below = 32 * i + lane;
    borders[i] = below + 1 < level_count ? (levels[below] + levels[below + 1]) / 2.0f : __int_as_float(0x7fc00000);
  }
  auto place_in = [&](int tile) { return min(left + 32 * tile + lane, cols - 1); };
  float pulls[TILES], own[TILES];
  float2 own_lines[TILES];
  u32 own_cols[TILES];
#pragma unroll
  for (int tile = 0; tile < TILES; tile++) {
    own_cols[tile] = order[place_in(tile)];
    pulls[tile] = all_pulls[row * cols + place_in(tile)];
    own[tile] = weights[row * cols + own_cols[tile]];
    own_lines[tile] = lines[row * ((cols + group - 1) / group) + own_cols[tile] / group];
  }
#pragma unroll
  for (int tile = TILES - 1; tile >= 0; tile--) {
    u32 first = left + 32 * tile;
    if (first >= cols) continue;
    auto tie = [&](int turn, int in) { return __ldg(factor + u64(min(first + turn, cols - 1)) * cols + place_in(in)); };
    float ties[TILES][32];
#pragma unroll
    for (int in = tile; in >= 0; in--) {
#pragma unroll
      for (int turn = 31; turn >= 0; turn--) ties[in][turn] = tie(turn, in);
    }
    float2 line = own_lines[tile];
    float per_step = line.x == 0.0f ? 0.0f : 1.0f / line.x;
    float start = (own[tile] + line.y) * per_step, per_pull = per_step / tie(lane, tile);
    // A lane past the last column has no error.
    bool is_column = first + lane < cols;
    __syncwarp();
    columns[threadIdx.x / 32][lane] = is_column ? make_float4(own[tile], line.x, line.y, 0.0f) : float4{};
    __syncwarp();
    u32 level = 0;
#pragma unroll
    for (int turn = 31; turn >= 0; turn--) {
      float4 column = columns[threadIdx.x / 32][turn];
      float scaled = __shfl_sync(FULL_WARP, fmaf(pulls[tile], per_pull, start), turn);
      u32 found = 0;
#pragma unroll
      for (int i = 0; i < BORDERS; i++) found += __popc(__ballot_sync(FULL_WARP, scaled >= borders[i]));
      float error = column.x - (column.y * levels[found] - column.z);
      if (lane == turn) level = found;
      // Lanes that have had their turn add what lies above the diagonal, and never look again.
#pragma unroll
      for (int in = tile; in >= 0; in--) pulls[in] = fmaf(error, ties[in][turn], pulls[in]);
    }
    if (is_column) {
      float value = line.x * levels[level] - line.y;
      errors[row * GPTQ_BLOCK + 32 * tile + lane] = own[tile] - value;
      indices[row * cols + own_cols[tile]] = level;
      values[row * cols + own_cols[tile]] = value;
    }
  }
}

#define ROUND_COLUMNS(name, borders)                                                                                    \
  KERNEL(name, const float* weights, u32 cols, const float* factor, const u32* order, u32 left, const float2* lines,    \
         u32 group, const float* levels, u32 level_count, const float* pulls, float* errors, u8* indices,               \
         float* values) {                                                                                               \
    round_block<borders>(threads, weights, cols, factor, order, left, lines, group, levels, level_count, pulls, errors, \
                         indices, values);                                                                              \
  }
ROUND_COLUMNS(round_columns, 1)
ROUND_COLUMNS(round_columns_to_many_levels, 8)

// As `round_columns`, for a grid with a codebook. All lanes of a warp work out the same vector, and share the search.
// `levels` has the negative magnitudes and then the positive ones, and `entries` are those of `Codebook`.
KERNEL(round_vectors, const float* weights, u32 cols, const float* factor, const u32* order, u32 left,
       const float2* lines, u32 group, const float* all_levels, u32 level_count, const float* all_pulls, float* errors,
       u8* indices, float* values, const u32* entries, u32 entry_count, u32 width, u32 has_even_signs) {
  __shared__ float magnitudes[8], pulls_by_warp[WARPS][GPTQ_BLOCK];
  u32 positive = level_count / 2;
  if (threadIdx.x < positive) magnitudes[threadIdx.x] = all_levels[positive + threadIdx.x];
  __syncthreads();
  THREAD_OR_RETURN(index);
  u32 lane = index % 32, count = min(cols - left, u32(GPTQ_BLOCK));
  u64 row = index / 32;
  float* pulls = pulls_by_warp[threadIdx.x / 32];
  for (u32 place = lane; place < count; place += 32) pulls[place] = all_pulls[row * cols + left + place];
  auto tie = [&](u32 later, u32 place) { return __ldg(factor + u64(left + later) * cols + left + place); };
  for (int first = count - VECTOR; first >= 0; first -= VECTOR) {
    __syncwarp();
    u32 col = order[left + first];
    float step = lines[row * ((cols + group - 1) / group) + col / group].x;
    float own[VECTOR], wanted[VECTOR], costs[VECTOR];
#pragma unroll
    for (int at = 0; at < VECTOR; at++) own[at] = weights[row * cols + col + at], wanted[at] = pulls[first + at];
#pragma unroll
    for (int at = VECTOR - 1; at >= 0; at--) {
      float pivot = tie(first + at, first + at), shift = wanted[at] / pivot;
      wanted[at] = own[at] + shift;
      costs[at] = pivot * pivot;
#pragma unroll
      for (int earlier = 0; earlier < at; earlier++) {
        float tied = tie(first + at, first + earlier);
        wanted[earlier] -= shift * tied;
        costs[at] += tied * tied;
      }
    }
    u32 negatives = 0, cheapest = 0;
    float least = -LOWEST;
#pragma unroll
    for (int at = 0; at < VECTOR; at++) {
      negatives |= u32(wanted[at] < 0.0f) << at;
      float cost = costs[at] * fabsf(wanted[at]);
      if (cost < least) least = cost, cheapest = at;
    }
    if (has_even_signs) negatives ^= __popc(negatives) % 2 << cheapest;

    // An entry of four is tried in both halves of the vector at once.
    u32 best[2] = {0xffffffffu, 0xffffffffu};
    for (u32 entry = lane; entry < entry_count; entry += 32) {
      u32 digits = __ldg(entries + entry) * (width == VECTOR ? 1 : 0x10001);
      float sums[2] = {};
#pragma unroll
      for (int at = 0; at < VECTOR; at++) {
        float error = (negatives >> at & 1 ? -wanted[at] : wanted[at]) - step * magnitudes[digits >> 4 * at & 15];
        sums[at / 4] = fmaf(costs[at] * error, error, sums[at / 4]);
      }
#pragma unroll
      for (int half = 0; half < 2; half++) {
        float cost = width == VECTOR ? sums[0] + sums[1] : sums[half];
        best[half] = min(best[half], (__float_as_uint(cost) & ~ENTRY_MASK) | entry);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      for (int distance = 16; distance > 0; distance /= 2) {
        best[half] = min(best[half], __shfl_xor_sync(FULL_WARP, best[half], distance));
      }
    }
    u32 digits = entries[best[0] & ENTRY_MASK] | (width == VECTOR ? 0 : entries[best[1] & ENTRY_MASK] << 16);

#pragma unroll
    for (int at = 0; at < VECTOR; at++) {
      u32 digit = digits >> 4 * at & 15;
      bool is_negative = negatives >> at & 1;
      float value = step * (is_negative ? -magnitudes[digit] : magnitudes[digit]), error = own[at] - value;
      for (int place = lane; place < first; place += 32) pulls[place] = fmaf(error, tie(first + at, place), pulls[place]);
      if (lane == at) {
        errors[row * GPTQ_BLOCK + first + at] = error;
        indices[row * cols + col + at] = is_negative ? positive - 1 - digit : positive + digit;
        values[row * cols + col + at] = value;
      }
    }
  }
}
