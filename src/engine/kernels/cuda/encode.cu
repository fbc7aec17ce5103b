// The quantize kernel: each team chooses its block's scale, then rounds, measures and packs.

// Mirrors `EncodeArguments` in `lane.rs`.
struct Arguments {
  u32 rows, cols, block_rows, block_cols, blocks_per_row, blocks, line_bytes;
  float global, parameter;
  float preset_stored, preset_step, preset_zero_point, preset_threshold;
};

constexpr int CODES_PER_WORD = STORED_BITS == 8 ? 4 : UNIT;
// A one in the lowest bit of each code of a word.
constexpr u32 EACH_CODE = STORED_BITS == 8 ? 0x01010101u : STORED_BITS == 4 ? 0x11111111u : 0x5555u;
// Signed codes are packed with this added, so that none borrows from its neighbour. Flipping the
// same bit afterwards gives two's complement.
constexpr u32 FLIP = MANTISSA_BITS > 0 || BIAS > 0 ? 0 : 1u << (STORED_BITS - 1);

// With a correctly rounded reciprocal, one correction gives the correctly rounded quotient
// (Markstein), as long as nothing underflows.
template <bool TAME> DEVICE float divide(float weight, float divisor, float reciprocal) {
  if (!TAME) return weight / divisor;
  float estimate = weight * reciprocal;
  return fmaf(fmaf(-estimate, divisor, weight), reciprocal, estimate);
}

template <bool TAME>
DEVICE Rounded round_weight(float weight, const BlockScale& scale, float divisor, float reciprocal) {
  if (RULE == Rule::Ternary) {
    float sign = fabsf(weight) > scale.threshold ? copysignf(1.0f, weight) : 0.0f;
    return {sign, __float_as_uint(sign + INTEGER_SHIFT)};
  }
  if (MANTISSA_BITS == 0) {
    float scaled = divide<TAME>(weight, divisor, reciprocal);
    return to_integer(scaled, LOW - scale.zero_point, HIGH - scale.zero_point);
  }
  Rounded magnitude = to_minifloat(divide<TAME>(fabsf(weight), divisor, reciprocal));
  u32 sign = (__float_as_uint(weight) >> (32 - VALUE_BITS)) & (1u << (VALUE_BITS - 1));
  return {copysignf(magnitude.value, weight), magnitude.code | sign};
}

DEVICE void store_codes(u8* __restrict__ target, u64 codes, int count) {
  if (count <= 0) return;
  if (ALIGNED && STORED_BITS == 8) *(u64*)target = codes;
  if (ALIGNED && STORED_BITS == 4) *(u32*)target = u32(codes);
  if (ALIGNED && STORED_BITS == 2) *(u16*)target = u16(codes);
  if (ALIGNED) return;
  codes &= ~0ull >> (64 - count * STORED_BITS);
  for (int byte = 0; byte * 8 < count * STORED_BITS; byte++) target[byte] = u8(codes >> (8 * byte));
}

template <bool TAME>
DEVICE void round_block(const Block& block, const BlockScale& scale, u8* __restrict__ codes,
                        u32 line_bytes, Meter& meter) {
  float divisor = scale.step == 0.0f ? 1.0f : scale.step, reciprocal = 1.0f / divisor;
  u32 offset = MANTISSA_BITS > 0 ? 0 : int(scale.zero_point) + BIAS + FLIP - INTEGER_SHIFT_BITS;
  block.for_each_unit([&](const Unit& unit, Place at) {
    u32 words[2] = {offset * EACH_CODE, offset * EACH_CODE};
#pragma unroll
    for (int i = 0; i < UNIT; i++) {
      Rounded rounded = round_weight<TAME>(unit.at[i], scale, divisor, reciprocal);
      words[i / CODES_PER_WORD] += rounded.code << (i % CODES_PER_WORD * STORED_BITS);
      meter.add(unit.at[i], rounded.value * scale.step);
    }
    u64 packed = u64(words[1] ^ (FLIP * EACH_CODE)) << 32 | (words[0] ^ (FLIP * EACH_CODE));
    store_codes(codes + (at.row * line_bytes + at.col / UNIT * STORED_BITS +
                         (ALIGNED ? 0 : at.col % UNIT)),
                packed, at.count);
  });
}

extern "C" __global__ void __launch_bounds__(THREADS)
run(Arguments call, const u8* __restrict__ input, u8* __restrict__ codes, float* __restrict__ scales,
    signed char* __restrict__ zero_points, double* totals) {
  Meter meter;
  u32 index = (blockIdx.x * THREADS + threadIdx.x) / TEAM, teams = gridDim.x * (THREADS / TEAM);
  u32 down = index / call.blocks_per_row, across = index % call.blocks_per_row;
  u32 down_step = teams / call.blocks_per_row, across_step = teams % call.blocks_per_row;
  for (; index < call.blocks; index += teams) {
    Block block = {input, call.cols, down * call.block_rows, across * call.block_cols};
    block.rows = HELD > 0 ? 1 : min(call.block_rows, call.rows - block.top);
    block.cols = min(call.block_cols, call.cols - block.left);
    block.hold();
    BlockScale scale = {call.preset_stored, call.preset_step, call.preset_zero_point,
                        call.preset_threshold};
    if (!PRESET) scale = choose_scale(block, call.global, call.parameter);

    float step = fabsf(scale.step);
    if (RULE == Rule::Ternary || (step > 0x1p-60f && step < 0x1p60f)) {
      round_block<true>(block, scale, codes, call.line_bytes, meter);
    } else {
      round_block<false>(block, scale, codes, call.line_bytes, meter);
    }
    if (threadIdx.x % TEAM == 0) {
      scales[index] = scale.stored;
      if (ZERO_POINT) zero_points[index] = int(scale.zero_point);
      if (scale.floored) meter.sums[FLOORED] += 1.0f;
      if (scale.saturated) meter.sums[SATURATED] += 1.0f;
    }
    down += down_step, across += across_step;
    if (across >= call.blocks_per_row) across -= call.blocks_per_row, down++;
  }
  meter.publish(totals);
}
