// Chooses a block's scale. Mirrors `cpu/scales.rs` and `cpu/search.rs`, which explain the steps.

struct BlockScale {
  float stored, step, zero_point, threshold, minimum;
  bool floored, saturated;
};

DEVICE float round_scale(float scale, bool up) {
  scale = fminf(scale, GRID_MAX);
  if (scale < GRID_MIN_NORMAL) {
    float steps = scale / GRID_FLOOR;
    return (up ? ceilf(steps) : rintf(steps)) * GRID_FLOOR;
  }
  u32 bits = __float_as_uint(scale), mask = (1u << GRID_DROPPED_BITS) - 1;
  u32 carry = up ? mask : (mask >> 1) + ((bits >> GRID_DROPPED_BITS) & 1 & mask);
  return __uint_as_float((bits + carry) & ~mask);
}

DEVICE BlockScale with_scale(float rounded, bool negative, Extremes extremes, float global) {
  float magnitude = rounded == 0.0f ? GRID_FLOOR : rounded;
  BlockScale scale = {negative ? -magnitude : magnitude};
  scale.step = GLOBAL == Global::None       ? scale.stored
               : GLOBAL == Global::Multiply ? scale.stored * global
                                            : scale.stored / global;
  if (ZERO_POINT) {
    float centre = (extremes.max * 0.5f + extremes.min * 0.5f) / scale.step;
    scale.zero_point = fminf(fmaxf(rintf((LOW + HIGH) * 0.5f - centre), LOW), HIGH);
  }
  return scale;
}

DEVICE BlockScale spanning(Extremes extremes, float down, float up) {
  float depth = round_scale(fabsf(extremes.min) * down, false);
  float wanted = fabsf(extremes.max) * up / (HIGH - LOW) + depth / (HIGH - LOW);
  float step = fmaxf(round_scale(wanted, false), GRID_FLOOR);
  bool floored = extremes.peak() > 0.0f && wanted < GRID_FLOOR;
  return {step, step, LOW, 0.0f, 0.0f - depth, floored, fmaxf(wanted, -extremes.min) * 0.999f > GRID_MAX};
}

DEVICE BlockScale candidate_at(int index, Extremes extremes, const BlockScale& usual, float global) {
  constexpr int COUNT = sizeof(FACTORS) / sizeof(float);
  if (MINIMUM) return spanning(extremes, FACTORS[index % COUNT], FACTORS[index / COUNT]);
  float rounded = round_scale(fabsf(usual.stored) * FACTORS[index], false);
  return with_scale(rounded, usual.stored < 0.0f, extremes, global);
}

struct ErrorBound {
  float error;
  Extremes span;

  DEVICE bool holds_for(const BlockScale& scale) const {
    float step = fabsf(scale.step);
    bool invertible = step > 1e-30f && step < 1e30f && error > step * 1e-3f;
    float clipped_above = span.max - scale.minimum - (HIGH - scale.zero_point) * step;
    float clipped_below = (LOW - scale.zero_point) * step + scale.minimum - span.min;
    return invertible && (VALUE_BITS <= 4 || fmaxf(fmaxf(step, clipped_above), clipped_below) <= error);
  }
};

// In whole units or, if WEIGHTED, as the bits of a float that is not negative, which order as it does.
DEVICE u64 squared_error(const Block& block, const BlockScale& scale, float units_per_weight) {
  constexpr float SUM_BASE = 8388608.0f;
  float inverse_step = 1.0f / scale.step, units_per_step = scale.step * units_per_weight;
  float low = LOW - scale.zero_point, high = HIGH - scale.zero_point, weighted = 0.0f;
  float origin = -scale.minimum / scale.step;
  u64 total = 0;
  block.for_each_unit([&](const Unit& unit, Place at) {
    // With a minimum no code need be zero, so the zeros beyond the block would have an error.
    if (MINIMUM && at.count <= 0) return;
    float sum = SUM_BASE;
#pragma unroll
    for (int i = 0; i < UNIT; i++) {
      float scaled = MINIMUM ? fmaf(inverse_step, unit.at[i], origin) : inverse_step * unit.at[i];
      float error = MANTISSA_BITS > 0 ? fabsf(scaled) - to_minifloat(fabsf(scaled)).value
                                      : scaled - to_integer(scaled, low, high).value;
      error *= units_per_step;
      sum = fmaf(error, error, sum);
      if (WEIGHTED && i < at.count) weighted += error * error * __ldg(block.importance + at.col + i);
    }
    total += __float_as_uint(sum) & 0x7fffff;
  });
  return WEIGHTED ? __float_as_uint(team_sum(weighted)) : team_sum(total);
}

DEVICE BlockScale improve(const Block& block, Extremes extremes, BlockScale usual, float global) {
  float peak = extremes.peak();
  ErrorBound bound = {VALUE_BITS > 4 ? peak * 0.125f : peak,
                      ZERO_POINT || MINIMUM ? extremes : Extremes{-peak, peak}};
  if (CANDIDATES == 1 || usual.floored || usual.saturated || !bound.holds_for(usual)) return usual;
  float units_per_weight = 720.0f / bound.error;
  u64 least = squared_error(block, usual, units_per_weight);
  if (!WEIGHTED) least -= min(least, block.count());
  BlockScale best = usual;
#pragma unroll 1
  for (int index = 1; index < CANDIDATES; index++) {
    BlockScale candidate = candidate_at(index, extremes, usual, global);
    if (!bound.holds_for(candidate)) continue;
    u64 error = squared_error(block, candidate, units_per_weight);
    if (error < least) best = candidate, least = error;
  }
  return best;
}

DEVICE float binade(u32 bits) { return __uint_as_float(bits & 0x7f800000u); }

DEVICE float usual_step(const Block& block, Extremes extremes) {
  constexpr float HALF_RANGE = (HIGH - LOW) / 2.0f;
  float peak = extremes.peak();
  if (RULE == Rule::SignedPeak) return peak / -LOW;
  if (RULE == Rule::SharedExponent) {
    return binade(__float_as_uint(peak) + (1 << 21)) / binade(__float_as_uint(HIGH));
  }
  if (RULE == Rule::AbsMean) {
    float norm = normalizer(peak);
    return float(tally(block, 0.0f, norm).sum / double(block.count()) / double(norm)) / HALF_RANGE;
  }
  if (ZERO_POINT) return fabsf(extremes.max / (HIGH - LOW) - extremes.min / (HIGH - LOW));
  return peak / HALF_RANGE;
}

DEVICE BlockScale choose_scale(const Block& block, float global, float parameter) {
  Extremes extremes = extremes_of(block);
  float peak = extremes.peak();
  if (!isfinite(peak)) return {1.0f, 1.0f};
  if (MINIMUM) return improve(block, extremes, spanning(extremes, 1.0f, 1.0f), global);
  if (RULE == Rule::Ternary) {
    float norm = normalizer(peak);
    Tally kept = tally(block, ternary_threshold(block, peak, norm, parameter), norm);
    float scale = kept.count == 0 ? 1.0f : float(kept.sum / double(kept.count) / double(norm));
    return {scale, scale, 0.0f, kept.threshold};
  }
  float step = usual_step(block, extremes);
  float wanted = GLOBAL == Global::None ? step : GLOBAL == Global::Multiply ? step / global : step * global;
  float rounded = round_scale(wanted, ROUND_UP);
  bool negative = RULE == Rule::SignedPeak && extremes.max > -extremes.min;
  BlockScale usual = with_scale(rounded, negative, extremes, global);
  usual.floored = peak > 0.0f && (rounded == 0.0f || wanted < GRID_FLOOR);
  usual.saturated = wanted * 0.999f > GRID_MAX;
  return improve(block, extremes, usual, global);
}
