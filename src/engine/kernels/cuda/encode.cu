// The quantize kernel: each team chooses its block's scale, then rounds, measures and packs.

// Mirrors `EncodeArguments` in `lane.rs`.
struct Arguments {
  u32 rows, cols, block_rows, block_cols, blocks_per_row, blocks, line_bytes;
  float global, parameter;
  float preset_stored, preset_step, preset_zero_point, preset_threshold, preset_minimum;
};

// The room that a code has while it is rounded. Those that straddle bytes are squeezed afterwards.
constexpr int FIELD_BITS = STRADDLES ? 8 : STORED_BITS;
constexpr int CODES_PER_WORD = FIELD_BITS == 8 ? 4 : UNIT;
// A one in the lowest bit of each code of a word.
constexpr u32 EACH_CODE = FIELD_BITS == 8 ? 0x01010101u : FIELD_BITS == 4 ? 0x11111111u : 0x5555u;
// Signed codes are packed with this added, so that none borrows from its neighbour. Flipping the
// same bit afterwards gives two's complement.
constexpr u32 FLIP = MANTISSA_BITS > 0 || BIAS > 0 ? 0 : 1u << (FIELD_BITS - 1);
constexpr int SIGN_BIT = (MANTISSA_BITS > 0 ? VALUE_BITS : FIELD_BITS) - 1;
constexpr u32 SIGNS = EACH_CODE << SIGN_BIT;

// With a correctly rounded reciprocal, one correction gives the correctly rounded quotient
// (Markstein), as long as nothing underflows.
template <bool TAME> DEVICE float divide(float weight, float divisor, float reciprocal) {
  if (!TAME) return weight / divisor;
  float estimate = weight * reciprocal;
  constexpr bool POWER_OF_TWO = GRID_DROPPED_BITS == 23 && GLOBAL == Global::None;
  return POWER_OF_TWO ? estimate : fmaf(fmaf(-estimate, divisor, weight), reciprocal, estimate);
}

// What rounding needs of a block's scale.
struct Rounding {
  float step, divisor, reciprocal, threshold, minimum, low, high;
  u32 offset;
};

// The weights from `first` on as one word of codes.
template <bool TAME>
DEVICE u32 round_word(const Unit& unit, int first, const Rounding& to, Meter& meter) {
  u32 word = to.offset * EACH_CODE, top_bits = 0;
#pragma unroll
  for (int i = CODES_PER_WORD - 1; i >= 0; i--) {
    float weight = unit.at[first + i], output;
    if (MANTISSA_BITS > 0) {
      Rounded magnitude = to_minifloat(divide<TAME>(fabsf(weight), to.divisor, to.reciprocal));
      int shift = i * FIELD_BITS - DROPPED_BITS;
      word += shift < 0 ? magnitude.code >> -shift : magnitude.code << shift;
      top_bits = __funnelshift_l(__float_as_uint(weight), top_bits, FIELD_BITS);
      meter.add(fabsf(weight), magnitude.value * to.step);
      output = copysignf(magnitude.value * to.step, weight);
    } else {
      float sign = fabsf(weight) > to.threshold ? copysignf(1.0f, weight) : 0.0f;
      float shifted = MINIMUM ? weight - to.minimum : weight;
      Rounded rounded = RULE == Rule::Ternary
          ? Rounded{sign, __float_as_uint(sign + INTEGER_SHIFT)}
          : to_integer(divide<TAME>(shifted, to.divisor, to.reciprocal), to.low, to.high);
      word += rounded.code << (i * FIELD_BITS);
      output = MINIMUM ? rounded.value * to.step + to.minimum : rounded.value * to.step;
      meter.add(weight, output);
    }
    // A tiny step can turn a non-zero code into zero, so the codes cannot tell the signs.
    if (!TAME) meter.count_sign(output);
  }
  return (word ^ (FLIP * EACH_CODE)) | ((top_bits >> (FIELD_BITS - 1 - SIGN_BIT)) & SIGNS);
}

// Counts all at once the codes of a word that differ from the code for zero, and those below it.
DEVICE void count_signs(u32 word, const Rounding& to, u32& non_zero, u32& negative) {
  constexpr u32 BELOW_SIGNS = SIGNS - EACH_CODE;
  u32 codes = word ^ (FLIP * EACH_CODE), zeros = (to.offset + INTEGER_SHIFT_BITS) * EACH_CODE;
  u32 differ = MANTISSA_BITS > 0 ? word & BELOW_SIGNS : codes ^ zeros;
  u32 flags = (((differ & BELOW_SIGNS) + BELOW_SIGNS) | differ) & SIGNS;
  u32 borrows = ~((codes | SIGNS) - (zeros & BELOW_SIGNS));
  u32 below = MANTISSA_BITS > 0 ? word : (~codes & zeros) | (~differ & borrows);
  non_zero += __popc(flags);
  negative += __popc(flags & below);
}

DEVICE u64 squeeze(u64 fields) {
  u64 codes = 0;
#pragma unroll
  for (int i = 0; i < UNIT; i++) codes |= (fields >> (8 * i) & ((1u << STORED_BITS) - 1)) << (i * STORED_BITS);
  return codes;
}

DEVICE void store_codes(u8* __restrict__ target, u64 codes, int count) {
  if (count <= 0) return;
  if (ALIGNED && STORED_BITS == 8) *(u64*)target = codes;
  if (ALIGNED && STORED_BITS == 4) *(u32*)target = u32(codes);
  if (ALIGNED && STORED_BITS == 2) *(u16*)target = u16(codes);
  if (ALIGNED && !STRADDLES) return;
  codes &= ~0ull >> (64 - count * STORED_BITS);
  for (int byte = 0; byte * 8 < count * STORED_BITS; byte++) target[byte] = u8(codes >> (8 * byte));
}

// A TAME step is far from both ends of F32's range, and its codes tell the signs of their values.
template <bool TAME>
DEVICE void round_block(const Block& block, const BlockScale& scale, u8* __restrict__ codes,
                        u32 line_bytes, Meter& meter) {
  float divisor = !TAME && scale.step == 0.0f ? 1.0f : scale.step;
  u32 offset = MANTISSA_BITS > 0 ? 0 : int(scale.zero_point) + BIAS + FLIP - INTEGER_SHIFT_BITS;
  Rounding to = {scale.step, divisor, 1.0f / divisor, scale.threshold, scale.minimum,
                 LOW - scale.zero_point, HIGH - scale.zero_point, offset};
  u32 non_zero = 0, negative = 0;
  block.for_each_unit([&](const Unit& unit, Place at) {
    if (MINIMUM && at.count <= 0) return;
    u64 packed = 0;
#pragma unroll
    for (int first = 0; first < UNIT; first += CODES_PER_WORD) {
      u32 word = round_word<TAME>(unit, first, to, meter);
      if (TAME) count_signs(word, to, non_zero, negative);
      packed |= u64(word) << (first * FIELD_BITS);
    }
    if (STRADDLES) packed = squeeze(packed);
    store_codes(codes + (at.row * line_bytes + at.col * STORED_BITS / 8), packed, at.count);
  });
  if (RULE == Rule::SignedPeak && scale.step < 0.0f) negative = non_zero - negative;
  if (TAME) meter.sums[POSITIVE] += non_zero - negative, meter.sums[NEGATIVE] += negative;
}

extern "C" __global__ void __launch_bounds__(THREADS)
run(Arguments call, const u8* __restrict__ input, u8* __restrict__ codes, float* __restrict__ scales,
    signed char* __restrict__ zero_points, float* __restrict__ minimums, double* totals,
    const float* importance) {
  Meter meter;
  u32 index = (blockIdx.x * THREADS + threadIdx.x) / TEAM, teams = gridDim.x * (THREADS / TEAM);
  u32 down = index / call.blocks_per_row, across = index % call.blocks_per_row;
  u32 down_step = teams / call.blocks_per_row, across_step = teams % call.blocks_per_row;
  for (; index < call.blocks; index += teams) {
    Block block = {input, call.cols, down * call.block_rows, across * call.block_cols};
    block.rows = HELD > 0 ? 1 : min(call.block_rows, call.rows - block.top);
    block.cols = min(call.block_cols, call.cols - block.left);
    // The usual groups fill their team's registers exactly, so all of this is known at compile time.
    constexpr u32 GROUP = TEAM * HELD * UNIT;
    if (FULL_GROUPS) block = {input, GROUP, index, 0, 1, GROUP};
    u32 line_bytes = FULL_GROUPS ? GROUP * STORED_BITS / 8 : call.line_bytes;
    block.importance = importance;
    block.hold();
    BlockScale scale = {call.preset_stored, call.preset_step, call.preset_zero_point,
                        call.preset_threshold, call.preset_minimum};
    if (!PRESET) scale = choose_scale(block, call.global, call.parameter);

    float step = fabsf(scale.step);
    if (!MINIMUM && step > 0x1p-60f && step < 0x1p60f) {
      round_block<true>(block, scale, codes, line_bytes, meter);
    } else {
      round_block<false>(block, scale, codes, line_bytes, meter);
    }
    if (threadIdx.x % TEAM == 0) {
      scales[index] = scale.stored;
      if (ZERO_POINT) zero_points[index] = int(scale.zero_point);
      if (MINIMUM) minimums[index] = scale.minimum;
      if (scale.floored) meter.sums[FLOORED] += 1.0f;
      if (scale.saturated) meter.sums[SATURATED] += 1.0f;
    }
    down += down_step, across += across_step;
    if (across >= call.blocks_per_row) across -= call.blocks_per_row, down++;
  }
  meter.publish(totals);
}
