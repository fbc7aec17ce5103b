// Ternary thresholds. Mirrors `cpu/ternary.rs`, which explains them.

constexpr int MAX_DEPTH = 24;

DEVICE float percentile_threshold(const Block& block, float peak, float norm, float percent) {
  u64 count = block.count();
  u64 wanted = count - 1 - min(u64(percent / 100.0f * float(count - 1)), count - 1);
  u32 low = 0, high = __float_as_uint(peak);
  while (low < high) {
    u32 middle = low + (high - low) / 2;
    u64 above = tally(block, __uint_as_float(middle), norm).count;
    if (above == wanted) return __uint_as_float(middle);
    if (above > wanted) low = middle + 1;
    else high = middle;
  }
  return __uint_as_float(low);
}

DEVICE double gain(double sum, u64 count) { return count == 0 ? 0.0 : sum * sum / double(count); }

DEVICE bool may_hold_better(const Tally& left, const Tally& right, double best_gain, float norm) {
  double low = double(left.threshold) * double(norm), high = double(right.threshold) * double(norm);
  u64 between = left.count - right.count;
  bool holds_fixed_point =
      left.sum <= 2.0 * high * double(left.count) && right.sum >= 2.0 * low * double(right.count);
  return between > 1 && holds_fixed_point &&
         gain(right.sum + double(between) * high, left.count) > best_gain * 1.00000001;
}

DEVICE float optimal_threshold(const Block& block, float peak, float norm) {
  Tally left = tally(block, 0.0f, norm), rights[MAX_DEPTH];
  float best = 0.0f, next = peak * 0.5f;
  double best_gain = gain(left.sum, left.count);
  int depth = 0;
  do {
    Tally right = rights[depth++] = tally(block, next, norm);
    double right_gain = gain(right.sum, right.count);
    if (right_gain > best_gain) best = next, best_gain = right_gain;
    while (depth == MAX_DEPTH || !may_hold_better(left, right, best_gain, norm)) {
      left = right;
      if (--depth == 0) break;
      right = rights[depth - 1];
    }
    next = left.threshold * 0.5f + right.threshold * 0.5f;
  } while (depth > 0);
  return best;
}

DEVICE float ternary_threshold(const Block& block, float peak, float norm, float parameter) {
  if (THRESHOLD == Threshold::Manual) return parameter;
  if (THRESHOLD == Threshold::AbsMax) return parameter * peak;
  if (THRESHOLD == Threshold::Optimal) return optimal_threshold(block, peak, norm);
  if (THRESHOLD == Threshold::Percentile) return percentile_threshold(block, peak, norm, parameter);
  double mean = tally(block, 0.0f, norm).sum / double(block.count());
  if (THRESHOLD == Threshold::AbsMean) return parameter * float(mean / double(norm));
  return float((mean + double(parameter) * sqrt(variance(block, mean, norm))) / double(norm));
}
