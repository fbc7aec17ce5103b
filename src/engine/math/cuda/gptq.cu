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

// A warp for each row rounds the block of columns that starts at the place `left` in `order`, a tile of 32 at a time.
// Each column waits for the one before it, so nothing is read from global memory between them.
KERNEL(round_columns, const float* weights, u32 cols, const float* factor, const u32* order, u32 left,
       const float2* lines, u32 group, const float* all_levels, u32 level_count, const float* all_pulls, float* errors,
       u8* indices, float* values) {
  constexpr int TILES = GPTQ_BLOCK / 32;
  __shared__ float levels[256];
  for (u32 i = threadIdx.x; i < level_count; i += THREADS) levels[i] = all_levels[i];
  __syncthreads();
  THREAD_OR_RETURN(index);
  u32 lane = index % 32;
  u64 row = index / 32;
  auto place_in = [&](int tile) { return min(left + 32 * tile + lane, cols - 1); };
  float pulls[TILES];
#pragma unroll
  for (int tile = 0; tile < TILES; tile++) pulls[tile] = all_pulls[row * cols + place_in(tile)];
#pragma unroll
  for (int tile = TILES - 1; tile >= 0; tile--) {
    u32 first = left + 32 * tile;
    if (first >= cols) continue;
    auto tie = [&](int turn, u32 place) { return __ldg(factor + u64(min(first + turn, cols - 1)) * cols + place); };
    u32 place = place_in(tile), col = order[place], level = 0;
    float weight = weights[row * cols + col], error = 0.0f, ties[32];
    float2 line = lines[row * ((cols + group - 1) / group) + col / group];
    float per_pivot = 1.0f / tie(lane, place), per_step = line.x == 0.0f ? 0.0f : 1.0f / line.x;
#pragma unroll
    for (int turn = 0; turn < 32; turn++) ties[turn] = tie(turn, place);
#pragma unroll
    for (int turn = 31; turn >= 0; turn--) {
      if (lane == turn && first + lane < cols) {
        level = nearest_level(levels, level_count, (weight + pulls[tile] * per_pivot + line.y) * per_step);
        error = weight - (line.x * levels[level] - line.y);
      }
      // Lanes that have had their turn add what lies above the diagonal, and never look again.
      pulls[tile] = fmaf(__shfl_sync(FULL_WARP, error, turn), ties[turn], pulls[tile]);
    }
#pragma unroll
    for (int later = 0; later < tile; later++) {
#pragma unroll
      for (int turn = 31; turn >= 0; turn--) {
        pulls[later] = fmaf(__shfl_sync(FULL_WARP, error, turn), tie(turn, place_in(later)), pulls[later]);
      }
    }
    if (first + lane < cols) {
      errors[row * GPTQ_BLOCK + 32 * tile + lane] = error;
      indices[row * cols + col] = level;
      values[row * cols + col] = line.x * levels[level] - line.y;
    }
  }
}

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
