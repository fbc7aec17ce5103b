// Kernels that move values, or that make each row of their output from one row of their input.

KERNEL(widen_halves, const u16* halves, u32 is_bf16, float* floats, u64 first) {
  THREAD_OR_RETURN(index);
  floats[first + index] = is_bf16 ? widen<Float::Bf16>(halves[index]) : widen<Float::F16>(halves[index]);
}

// Each part is what the earlier ones left, rounded to BF16. Parts lie `stride` apart, with room for whole units.
KERNEL(split_floats, const float* floats, u64 count, u32 parts, u64 stride, u16* output) {
  static_assert(SPLIT_UNIT == 4, "a unit is loaded as a float4");
  THREAD_OR_RETURN(index);
  u64 first = index * SPLIT_UNIT;
  alignas(16) float rest[SPLIT_UNIT] = {};
  if (first + SPLIT_UNIT <= count) {
    *(float4*)rest = *(const float4*)(floats + first);
  } else {
#pragma unroll
    for (int i = 0; i < SPLIT_UNIT; i++) rest[i] = first + i < count ? floats[first + i] : 0.0f;
  }
  for (u32 part = 0; part < parts; part++) {
    alignas(8) u16 halves[SPLIT_UNIT];
#pragma unroll
    for (int i = 0; i < SPLIT_UNIT; i++) {
      // Rounding the bits of a NaN can carry them over into a zero.
      halves[i] = rest[i] == rest[i] ? narrow<Float::Bf16>(rest[i]) : 0x7fc0;
      rest[i] -= widen<Float::Bf16>(halves[i]);
    }
    *(uint2*)(output + part * stride + first) = *(uint2*)halves;
  }
}

KERNEL(select_bf16_rows, const u16* matrix, u64 cols, const u32* rows, float* output) {
  THREAD_OR_RETURN(index);
  output[index] = widen<Float::Bf16>(matrix[rows[index / cols] * cols + index % cols]);
}

KERNEL(select_rows, const float* matrix, u64 cols, const u32* rows, float* output) {
  THREAD_OR_RETURN(index);
  output[index] = matrix[rows[index / cols] * cols + index % cols];
}

KERNEL(add_rows, float* sums, u64 cols, const u32* rows, const float* factors, const float* terms) {
  THREAD_OR_RETURN(index);
  sums[rows[index / cols] * cols + index % cols] += factors[index / cols] * terms[index];
}

KERNEL(slice_runs, const float* matrix, u64 run, u64 first, u64 count, float* output) {
  THREAD_OR_RETURN(index);
  output[index] = matrix[index / count * run + first + index % count];
}

KERNEL(repeat_runs, const float* matrix, u64 run, u64 times, float* output) {
  THREAD_OR_RETURN(index);
  output[index] = matrix[index / (run * times) * run + index % run];
}

KERNEL(sum_runs, const float* matrix, u64 run, u64 times, float* output) {
  THREAD_OR_RETURN(index);
  const float* terms = matrix + index / run * run * times + index % run;
  float sum = 0.0f;
  for (u64 term = 0; term < times; term++) sum += terms[term * run];
  output[index] = sum;
}

KERNEL(join, const float* first, u64 first_run, const float* second, u64 second_run, float* output) {
  THREAD_OR_RETURN(index);
  u64 run = index / (first_run + second_run);
  u64 within = index % (first_run + second_run);
  output[index] = within < first_run ? first[run * first_run + within] : second[run * second_run + within - first_run];
}

// A whole warp calls it.
DEVICE float norm_factor(const float* run, u32 length, float epsilon) {
  float squares = 0.0f;
#pragma unroll 8
  for (u32 i = threadIdx.x % 32; i < length; i += 32) squares = fmaf(run[i], run[i], squares);
  return 1.0f / sqrtf(across_warp(squares, Sum()) / length + epsilon);
}

// A warp for each run.
KERNEL(inverse_rms, const float* values, u32 length, float epsilon, float* output) {
  THREAD_OR_RETURN(index);
  float factor = norm_factor(values + index / 32 * length, length, epsilon);
  if (index % 32 == 0) output[index / 32] = factor;
}

// A warp for each run. `gains` may be null.
KERNEL(rms_norm, const float* values, u32 length, const float* gains, u64 gain_count, float epsilon, float* __restrict__ output) {
  THREAD_OR_RETURN(index);
  u64 start = index / 32 * length;
  const float* run = values + start;
  float factor = norm_factor(run, length, epsilon);
  if (gains) gains += start % gain_count;
#pragma unroll 8
  for (u32 i = index % 32; i < length; i += 32) output[start + i] = run[i] * factor * (gains ? gains[i] : 1.0f);
}

// A thread for each pair that is rotated.
KERNEL(rope, float* heads, u64 head_dim, u64 heads_per_position, u64 first_position, const float* table, u64 pairs) {
  THREAD_OR_RETURN(index);
  u64 head = index / pairs;
  const float* angle = table + (first_position + head / heads_per_position) * 2 * pairs + index % pairs;
  float* pair = heads + head * head_dim + index % pairs;
  float x = pair[0];
  float y = pair[pairs];
  pair[0] = x * angle[0] - y * angle[pairs];
  pair[pairs] = y * angle[0] + x * angle[pairs];
}
