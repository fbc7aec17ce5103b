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
