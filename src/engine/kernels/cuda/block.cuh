// A team of TEAM threads shares one block of weights. Mirrors `cpu/block.rs` and `cpu/rounding.rs`.

// Combines one value from each thread of the team, and gives all of them the result.
template <typename T, typename Combine> DEVICE T across_team(T value, Combine combine) {
  constexpr int WIDTH = TEAM < 32 ? TEAM : 32;
  u32 members = (FULL_WARP >> (32 - WIDTH)) << (threadIdx.x % 32 / WIDTH * WIDTH);
#pragma unroll
  for (int distance = WIDTH / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(members, value, distance));
  }
  if (TEAM <= 32) return value;
  __shared__ T by_warp[THREADS / 32];
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = by_warp[0];
#pragma unroll
  for (int warp = 1; warp < THREADS / 32; warp++) value = combine(value, by_warp[warp]);
  __syncthreads();
  return value;
}

template <typename T> DEVICE T team_sum(T value) {
  return across_team(value, [](T a, T b) { return a + b; });
}

DEVICE float team_max(float value) {
  return across_team(value, [](float a, float b) { return fmaxf(a, b); });
}

// Where a unit lies in the matrix, and how many of its weights are inside the block.
struct Place {
  u32 row, col;
  int count;
};

// Small blocks are held in registers, HELD units to a thread. Others are read again for each pass.
struct Block {
  const u8* __restrict__ input;
  u32 stride, top, left, rows, cols;
  // Of each column, if WEIGHTED.
  const float* importance;
  Unit held[HELD > 0 ? HELD : 1];

  DEVICE u64 count() const { return u64(rows) * cols; }

  DEVICE Place place(u32 row, u32 unit_in_row) const {
    int remaining = row < rows ? int(cols - unit_in_row * UNIT) : 0;
    int count = FULL_GROUPS ? UNIT : ALIGNED ? (remaining > 0 ? UNIT : 0) : min(remaining, UNIT);
    return {top + row, left + unit_in_row * UNIT, count};
  }

  DEVICE Place held_place(int index) const { return place(0, threadIdx.x % TEAM + index * TEAM); }

  DEVICE Unit load(Place at) const {
    return load_floats<INPUT>(input, at.row * stride + at.col, at.count);
  }

  DEVICE void hold() {
#pragma unroll
    for (int index = 0; index < HELD; index++) held[index] = load(held_place(index));
  }

  // Visits this thread's units. Weights beyond `count` are zeros, which change no pass.
  template <int IN_FLIGHT = 2, typename Visit> DEVICE void for_each_unit(Visit visit) const {
    if (HELD > 0) {
#pragma unroll
      for (int index = 0; index < HELD; index++) visit(held[index], held_place(index));
      return;
    }
    u32 per_row = (cols + UNIT - 1) / UNIT, rank = threadIdx.x % TEAM;
    u32 row = rank / per_row, unit = rank % per_row;
    u32 row_step = TEAM / per_row, unit_step = TEAM % per_row;
    // Several units at a time, so that their loads overlap.
    while (row < rows) {
      Place at[IN_FLIGHT];
      Unit loaded[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++) {
        at[i] = place(row, unit);
        loaded[i] = load(at[i]);
        row += row_step, unit += unit_step;
        if (unit >= per_row) unit -= per_row, row++;
      }
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; i++) visit(loaded[i], at[i]);
    }
  }
};

struct Extremes {
  float min, max;

  DEVICE float peak() const { return fabsf(fmaxf(max, -min)); }
};

DEVICE Extremes extremes_of(const Block& block) {
  constexpr bool NEEDS_BOTH_ENDS = ZERO_POINT || MINIMUM || RULE == Rule::SignedPeak;
  float low = 0.0f, high = 0.0f;
  // This pass comes first, so it is the one that waits for memory.
  block.for_each_unit<4>([&](const Unit& unit, Place) {
#pragma unroll
    for (int i = 0; i < UNIT; i++) {
      high = fmaxf(high, NEEDS_BOTH_ENDS ? unit.at[i] : fabsf(unit.at[i]));
      low = fminf(low, unit.at[i]);
    }
  });
  high = team_max(high);
  return {NEEDS_BOTH_ENDS ? -team_max(-low) : -high, high};
}

DEVICE float normalizer(float peak) {
  return __uint_as_float(min(max(255u - (__float_as_uint(peak) >> 23), 1u), 254u) << 23);
}

struct Tally {
  float threshold;
  u64 count;
  double sum;
};

DEVICE Tally tally(const Block& block, float threshold, float norm) {
  constexpr float COARSE_SHIFT = 8.0f, FINE_SHIFT = 1.5f / 524288.0f;
  u32 count = 0;
  i64 coarse = 0, fine = 0;
  block.for_each_unit([&](const Unit& unit, Place) {
    int unit_coarse = 0, unit_fine = 0;
#pragma unroll
    for (int i = 0; i < UNIT; i++) {
      bool above = fabsf(unit.at[i]) > threshold;
      float magnitude = above ? fabsf(unit.at[i]) * norm : 0.0f;
      float shifted = magnitude + COARSE_SHIFT;
      float rest = magnitude - (shifted - COARSE_SHIFT) + FINE_SHIFT;
      count += above;
      unit_coarse += __float_as_int(shifted) - __float_as_int(COARSE_SHIFT);
      unit_fine += __float_as_int(rest) - __float_as_int(FINE_SHIFT);
    }
    coarse += unit_coarse, fine += unit_fine;
  });
  count = team_sum(count), coarse = team_sum(coarse), fine = team_sum(fine);
  return {threshold, count, (double(coarse) + double(fine) / 4194304.0) / 1048576.0};
}

DEVICE double variance(const Block& block, double mean, float norm) {
  constexpr double SQUARE_UNIT = double(1ull << 58);
  u64 high = 0, low = 0;
  block.for_each_unit([&](const Unit& unit, Place at) {
#pragma unroll
    for (int i = 0; i < UNIT; i++) {
      double distance = double(fabsf(unit.at[i])) * double(norm) - mean;
      u64 square = i < at.count ? u64(distance * distance * SQUARE_UNIT) : 0;
      high += square >> 31, low += square & 0x7fffffff;
    }
  });
  high = team_sum(high), low = team_sum(low);
  return (double(high) * 2147483648.0 + double(low)) / SQUARE_UNIT / double(block.count());
}

constexpr float INTEGER_SHIFT = 12582912.0f;
constexpr u32 INTEGER_SHIFT_BITS = 0x4b400000u;

struct Rounded {
  float value;
  u32 code;
};

// The code is the integer plus INTEGER_SHIFT_BITS.
DEVICE Rounded to_integer(float scaled, float low, float high) {
  float shifted = fminf(fmaxf(scaled, low), high) + INTEGER_SHIFT;
  return {shifted - INTEGER_SHIFT, __float_as_uint(shifted)};
}

constexpr int DROPPED_BITS = 23 - MANTISSA_BITS;

// The code is shifted left by DROPPED_BITS.
DEVICE Rounded to_minifloat(float magnitude) {
  magnitude = fminf(magnitude, HIGH);
  u32 binade = __float_as_uint(fmaxf(magnitude, MIN_NORMAL)) & 0x7f800000u;
  float value = fmaf(__uint_as_float(binade), float(1 << DROPPED_BITS), magnitude);
  value = fmaf(__uint_as_float(binade), -float(1 << DROPPED_BITS), value);
  // Scaled so that the minifloat's subnormals are F32's, the value's top bits are its code.
  return {value, __float_as_uint(value * (0x1p-126f / MIN_NORMAL))};
}
