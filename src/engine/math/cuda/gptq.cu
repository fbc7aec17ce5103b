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

// A warp for each row rounds the block of columns that starts at the place `left` in `order`.
KERNEL(round_columns, const float* weights, u32 cols, const float* factor, const u32* order, u32 left,
       const float2* lines, u32 group, const float* levels, u32 level_count, const float* all_pulls, float* errors,
       u8* indices, float* values) {
  constexpr int HELD = GPTQ_BLOCK / 32;
  THREAD_OR_RETURN(index);
  u32 lane = index % 32;
  u64 row = index / 32;
  float pulls[HELD];
#pragma unroll
  for (int i = 0; i < HELD; i++) pulls[i] = all_pulls[row * cols + min(left + 32 * i + lane, cols - 1)];
#pragma unroll
  for (int i = HELD - 1; i >= 0; i--) {
    u32 first = left + 32 * i;
    if (first >= cols) continue;
    u32 place = min(first + lane, cols - 1), col = order[place], level = 0;
    float weight = weights[row * cols + col], error = 0.0f;
    float2 line = lines[row * ((cols + group - 1) / group) + col / group];
    float per_pivot = 1.0f / factor[u64(place) * (cols + 1)], per_step = line.x == 0.0f ? 0.0f : 1.0f / line.x;
    for (int turn = min(31u, cols - 1 - first); turn >= 0; turn--) {
      const float* ties = factor + u64(first + turn) * cols;
      float tied[HELD];
#pragma unroll
      for (int j = 0; j <= i; j++) tied[j] = __ldg(ties + min(left + 32 * j + lane, cols - 1));
      if (lane == turn) {
        level = nearest_level(levels, level_count, (weight + pulls[i] * per_pivot + line.y) * per_step);
        error = weight - (line.x * levels[level] - line.y);
      }
      // Lanes that have had their turn add what lies above the diagonal, and never look again.
      float passed = __shfl_sync(FULL_WARP, error, turn);
#pragma unroll
      for (int j = 0; j <= i; j++) pulls[j] = fmaf(passed, tied[j], pulls[j]);
    }
    if (first + lane < cols) {
      errors[row * GPTQ_BLOCK + 32 * i + lane] = error;
      indices[row * cols + col] = level;
      values[row * cols + col] = line.x * levels[level] - line.y;
    }
  }
}
