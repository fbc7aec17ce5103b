// Mirrors `math/activations.rs`. `round_activations` in `mod.rs` gives these numbers.
enum class ActivationScale : u32 { Peak, PowerOfTwo, Fixed, E4m3 };

// A whole warp calls it.
DEVICE float peak_of(const float* run, u32 length) {
  u32 bits = 0;
  for (u32 i = threadIdx.x % 32; i < length; i += 32) bits = max(bits, __float_as_uint(run[i]) & 0x7fffffffu);
  return __uint_as_float(across_warp(bits, Max()));
}

DEVICE float binade_of(float value) { return __uint_as_float(__float_as_uint(value) & 0x7f800000u); }

DEVICE float nearest_level(float scaled, float low, float high, float least, float relative) {
  scaled = scaled < low ? low : scaled > high ? high : scaled;
  float spacing = fmaxf(least, binade_of(scaled) * relative);
  return rintf(scaled / spacing) * spacing;
}

// A warp for each row.
KERNEL(row_peaks, const float* values, u32 length, float* output) {
  THREAD_OR_RETURN(index);
  float peak = peak_of(values + index / 32 * length, length);
  if (index % 32 == 0) output[index / 32] = peak;
}

// A warp for each run.
KERNEL(round_activations, const float* values, u32 length, ActivationScale scale, float stored, float low, float high,
       float least, float relative, float* output) {
  THREAD_OR_RETURN(index);
  u64 start = index / 32 * length;
  float peak = peak_of(values + start, length), top = (high - low) / 2.0f, step = stored;
  if (scale == ActivationScale::Peak) step = peak / top;
  if (scale == ActivationScale::PowerOfTwo) step = binade_of(__uint_as_float(__float_as_uint(peak) + (1u << 21))) / binade_of(top);
  if (scale == ActivationScale::E4m3) step = nearest_level(peak / top * stored, -448.0f, 448.0f, 0x1p-9f, 0x1p-3f) / stored;
  step = fmaxf(step, 0x1p-126f);
  for (u32 i = index % 32; i < length; i += 32) {
    output[start + i] = nearest_level(values[start + i] / step, low, high, least, relative) * step;
  }
}
