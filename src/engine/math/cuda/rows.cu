// Kernels that move values, or that make each row of their output from one row of their input.

KERNEL(widen_halves, const u16* halves, u32 is_bf16, float* floats, u64 first) {
  THREAD_OR_RETURN(index);
  floats[first + index] = is_bf16 ? widen<Float::Bf16>(halves[index]) : widen<Float::F16>(halves[index]);
}

// Stores values as BF16, and returns what that left of them. `output` has room for all of them.
DEVICE Values store_bf16(u16* output, Values values) {
  struct alignas(8) Halves {
    u16 at[VALUES_PER_THREAD];
  } halves;
#pragma unroll
  for (int i = 0; i < VALUES_PER_THREAD; i++) {
    // Rounding the bits of a NaN can carry them over into a zero.
    halves.at[i] = values.at[i] == values.at[i] ? narrow<Float::Bf16>(values.at[i]) : 0x7fc0;
    values.at[i] -= widen<Float::Bf16>(halves.at[i]);
  }
  *(Halves*)output = halves;
  return values;
}

// Each part is what the earlier ones left, rounded to BF16. Parts lie `stride` apart.
KERNEL(split_floats, const float* floats, u64 length, u32 parts, u64 stride, u16* output) {
  THREAD_OR_RETURN(index);
  u64 first = index * VALUES_PER_THREAD;
  Values rest = load_values(floats, first, length);
  for (u32 part = 0; part < parts; part++) rest = store_bf16(output + part * stride + first, rest);
}

// Multiplies each row by its weight, and rounds to BF16. The weights may be null.
KERNEL(narrow_rows, const float* floats, u64 length, u64 cols, const float* weights, u16* output) {
  THREAD_OR_RETURN(index);
  u64 first = index * VALUES_PER_THREAD;
  u64 row = first / cols;
  u64 next_row = (row + 1) * cols;
  Values values = load_values(floats, first, length);
#pragma unroll
  for (int i = 0; i < VALUES_PER_THREAD; i++) {
    if (first + i == next_row && next_row < length) row++, next_row += cols;
    values.at[i] *= weights ? weights[row] : 1.0f;
  }
  store_bf16(output + first, values);
}

// The next kernels have a block for each row that they make or add.
#define EACH_COLUMN _Pragma("unroll 4") for (u32 col = threadIdx.x; col < cols; col += THREADS)

KERNEL(select_bf16_rows, const u16* __restrict__ matrix, u64 cols, const u32* rows, float* __restrict__ output) {
  u64 row = rows[blockIdx.x];
  EACH_COLUMN output[blockIdx.x * cols + col] = widen<Float::Bf16>(matrix[row * cols + col]);
}

KERNEL(select_rows, const float* __restrict__ matrix, u64 cols, const u32* rows, float* __restrict__ output) {
  u64 row = rows[blockIdx.x];
  EACH_COLUMN output[blockIdx.x * cols + col] = matrix[row * cols + col];
}

KERNEL(add_rows, float* __restrict__ sums, u64 cols, const u32* rows, const float* factors,
       const float* __restrict__ terms) {
  u64 row = rows[blockIdx.x];
  float factor = factors[blockIdx.x];
  EACH_COLUMN sums[row * cols + col] += factor * terms[blockIdx.x * cols + col];
}

KERNEL(mix_rows, const float* __restrict__ terms, u64 cols, const u32* rows, const float* factors, u64 count,
       float* __restrict__ output) {
  EACH_COLUMN {
    float sum = 0.0f;
#pragma unroll 4
    for (u64 at = blockIdx.x * count; at < (blockIdx.x + 1) * count; at++) sum += factors[at] * terms[rows[at] * cols + col];
    output[blockIdx.x * cols + col] = sum;
  }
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

// A team for each run, whose values it adds up.
KERNEL(sum_values, const float* matrix, u32 length, u32 team, float* output) {
  THREAD_OR_RETURN(index);
  const float* run = matrix + index / team * length;
  float sum = 0.0f;
#pragma unroll 8
  for (u32 i = index % team; i < length; i += team) sum += run[i];
  sum = across_warp_or_block(sum, team);
  if (index % team == 0) output[index / team] = sum;
}

KERNEL(join, const float* first, u64 first_run, const float* second, u64 second_run, float* output) {
  THREAD_OR_RETURN(index);
  u64 run = index / (first_run + second_run);
  u64 within = index % (first_run + second_run);
  output[index] = within < first_run ? first[run * first_run + within] : second[run * second_run + within - first_run];
}

// A whole team calls it.
DEVICE float norm_factor(const float* run, u32 length, u32 team, float epsilon) {
  float squares = 0.0f;
#pragma unroll 8
  for (u32 i = threadIdx.x % team; i < length; i += team) squares = fmaf(run[i], run[i], squares);
  return 1.0f / sqrtf(across_warp_or_block(squares, team) / length + epsilon);
}

// A team for each run.
KERNEL(inverse_rms, const float* values, u32 length, u32 team, float epsilon, float* output) {
  THREAD_OR_RETURN(index);
  float factor = norm_factor(values + index / team * length, length, team, epsilon);
  if (index % team == 0) output[index / team] = factor;
}

// A team for each run. `gains` may be null.
KERNEL(rms_norm, const float* values, u32 length, u32 team, const float* gains, u64 gain_count, float epsilon,
       float* __restrict__ output) {
  THREAD_OR_RETURN(index);
  u64 start = index / team * length;
  const float* run = values + start;
  float factor = norm_factor(run, length, team, epsilon);
  if (gains) gains += start % gain_count;
#pragma unroll 8
  for (u32 i = index % team; i < length; i += team) output[start + i] = run[i] * factor * (gains ? __ldg(gains + i) : 1.0f);
}

// A thread for each run.
KERNEL(softmax, float* values, u32 length) {
  THREAD_OR_RETURN(index);
  float* run = values + index * length;
  float top = LOWEST, total = 0.0f;
  for (u32 i = 0; i < length; i++) top = fmaxf(top, run[i]);
  for (u32 i = 0; i < length; i++) total += run[i] = expf(run[i] - top);
  for (u32 i = 0; i < length; i++) run[i] /= total;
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
