// The dequantize kernel, which also casts plain floats. Mirrors `cpu/decode.rs`.

// Mirrors `DecodeArguments` in `lane.rs`.
struct Arguments {
  u32 rows, cols, blocks_per_row, line_bytes;
};

// How many units a thread loads before it stores any, so that their loads overlap.
constexpr int IN_FLIGHT = 16 / UNIT;

// `count` codes from the column `col` on, which is a multiple of UNIT.
DEVICE u64 load_codes(const u8* __restrict__ line, u32 col, int count) {
  const u8* source = line + (STRADDLES ? col * STORED_BITS / 8 : col / UNIT * UNIT_BYTES);
  if (ALIGNED && !STRADDLES && UNIT_BYTES == 8) return __ldg((const u64*)source);
  if (ALIGNED && !STRADDLES && UNIT_BYTES == 4) return __ldg((const u32*)source);
  if (ALIGNED && !STRADDLES && UNIT_BYTES == 2) return __ldg((const u16*)source);
  int skipped = STRADDLES ? col * STORED_BITS % 8 : 0;
  u64 codes = 0;
  for (int byte = 0; byte * 8 < skipped + count * STORED_BITS; byte++) codes |= u64(source[byte]) << (8 * byte);
  return codes >> skipped;
}

// `code` has other codes above its low VALUE_BITS bits.
DEVICE float code_value(u32 code, float zero_point) {
  constexpr u32 SIGN = 1u << (VALUE_BITS - 1);
  if (MANTISSA_BITS == 0) {
    // As the low mantissa bits of 2^23, an offset-binary code needs no conversion instruction.
    u32 shifted = (code & (2 * SIGN - 1)) ^ (0x4b000000u | (BIAS > 0 ? 0 : SIGN));
    return __uint_as_float(shifted) - (8388608.0f + SIGN + zero_point);
  }
  u32 magnitude = code & (SIGN - 1);
  if (MAX_CODE < SIGN - 1 && magnitude > MAX_CODE) return __uint_as_float(0x7fc00000u);
  u32 bits = magnitude << (23 - MANTISSA_BITS) | ((code << (32 - VALUE_BITS)) & 0x80000000u);
  return __uint_as_float(bits) * (MIN_NORMAL * 0x1p126f);
}

DEVICE Unit decode_unit(const Arguments& call, const u8* __restrict__ input,
                        const float* __restrict__ steps, const signed char* __restrict__ zero_points,
                        const float* __restrict__ minimums, u32 row, u32 col, int count) {
  u64 codes = load_codes(input + row * call.line_bytes, col, count);
  Unit unit = {};
  float step = 0.0f, zero_point = MINIMUM ? LOW : 0.0f, minimum = 0.0f;
#pragma unroll
  for (int i = 0; i < UNIT; i++) {
    if (i >= count) break;
    if (i == 0 || GROUP % UNIT != 0) {
      u32 block = row * call.blocks_per_row + (GROUP == 0 ? 0 : (col + i) / max(GROUP, 1u));
      step = steps[block];
      if (ZERO_POINT) zero_point = zero_points[block];
      if (MINIMUM) minimum = minimums[block];
    }
    unit.at[i] = code_value(u32(codes >> (i * STORED_BITS)), zero_point) * step;
    if (MINIMUM) unit.at[i] += minimum;
  }
  return unit;
}

DEVICE void store_floats(u8* __restrict__ output, u32 first, const Unit& unit, int count, Meter& meter) {
  u16 halves[8];
#pragma unroll
  for (int i = 0; i < UNIT; i++) {
    halves[i] = narrow<OUTPUT>(unit.at[i]);
    float output_value = OUTPUT == Float::F32 ? unit.at[i] : widen<OUTPUT>(halves[i]);
    meter.add(unit.at[i], output_value);
    meter.count_sign(output_value);
    if (ALIGNED || i >= count) continue;
    if (OUTPUT == Float::F32) ((float*)output)[first + i] = unit.at[i];
    else ((u16*)output)[first + i] = halves[i];
  }
  if (!ALIGNED) return;
  if (OUTPUT == Float::F32) {
    *(float4*)((float*)output + first) = {unit.at[0], unit.at[1], unit.at[2], unit.at[3]};
  } else {
    auto pair = [&](int i) { return halves[i] | u32(halves[i + 1]) << 16; };
    *(uint4*)((u16*)output + first) = {pair(0), pair(2), pair(4), pair(6)};
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
run(Arguments call, const u8* __restrict__ input, u8* __restrict__ output, const float* __restrict__ steps,
    const signed char* __restrict__ zero_points, const float* __restrict__ minimums, double* totals,
    const float*) {
  Meter meter;
  u32 per_row = (call.cols + UNIT - 1) / UNIT;
  u32 index = blockIdx.x * THREADS + threadIdx.x, threads = gridDim.x * THREADS;
  u32 row = index / per_row, across = index % per_row;
  u32 row_step = threads / per_row, across_step = threads % per_row;
  while (row < call.rows) {
    Unit units[IN_FLIGHT];
    u32 firsts[IN_FLIGHT];
    int counts[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      // Past the end, the last row is read again and not stored, which spares the loads a branch.
      u32 line = min(row, call.rows - 1), col = across * UNIT;
      int count = ALIGNED ? UNIT : min(call.cols - col, u32(UNIT));
      firsts[i] = line * call.cols + col, counts[i] = row < call.rows ? count : 0;
      units[i] = FROM_CODES ? decode_unit(call, input, steps, zero_points, minimums, line, col, count)
                            : load_floats<INPUT>(input, firsts[i], count);
      row += row_step, across += across_step;
      if (across >= per_row) across -= per_row, row++;
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      if (counts[i] > 0) store_floats(output, firsts[i], units[i], counts[i], meter);
    }
  }
  meter.publish(totals);
}
