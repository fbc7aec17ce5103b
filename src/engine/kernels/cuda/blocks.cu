// GGUF's block types. A thread owns one group, and the groups of a block are neighbours in a warp.
//
// Every operation mirrors `cpu/blocks/tile.rs` and `fit.rs`, in the same order. The reasons are there.

struct Arguments {
  u32 groups;
  // Zero if there is none.
  u32 importance_length;
};

struct __align__(16) Group {
  float d, dmin, scale, min;
};

struct Line {
  float step, base, gain;
};

constexpr bool SHIFTED = LEVELS == Levels::Shifted;
constexpr float ROUNDER = 12582912.0f;
constexpr int TERNARY_ROUNDS = 4;

DEVICE float inverse(float value) { return fabsf(value) >= 1e-36f ? 1.0f / value : 0.0f; }
DEVICE float to_f16(float value) { return widen<Float::F16>(narrow<Float::F16>(value)); }
DEVICE float round_within(float value, float low, float high) {
  return fminf(fmaxf(value, low), high) + ROUNDER - ROUNDER;
}

template <int COUNT> DEVICE float nearest_of(const float (&levels)[COUNT], float value) {
  float level = levels[0];
#pragma unroll
  for (int i = 1; i < COUNT; i++) level = value > (levels[i - 1] + levels[i]) / 2.0f ? levels[i] : level;
  return level;
}

DEVICE float nearest_level(float value) {
  constexpr float uneven[] = UNEVEN_LEVELS, e2m1[] = E2M1_MAGNITUDES;
  if (LEVELS == Levels::Uneven) return nearest_of(uneven, value);
  if (LEVELS == Levels::E2m1) return copysignf(nearest_of(e2m1, fabsf(value)), value);
  return round_within(value, LOW, HIGH);
}

template <bool SUMS> DEVICE float across_block(float value) {
#pragma unroll
  for (int distance = 1; distance < GROUPS; distance *= 2) {
    float other = __shfl_xor_sync(FULL_WARP, value, distance);
    float first = threadIdx.x & distance ? other : value, second = threadIdx.x & distance ? value : other;
    value = SUMS ? first + second : fabsf(second) > fabsf(first) ? second : first;
  }
  return value;
}

DEVICE Group unscaled(float step, float base) {
  return {to_f16(step), SHIFTED ? -to_f16(base) : 0.0f, 1.0f, 1.0f};
}

DEVICE Line better(Line old, Line other) { return other.gain > old.gain ? other : old; }

#define EACH _Pragma("unroll") for (int i = 0; i < GROUP; i++)

struct Tile {
  float values[GROUP], weights[GROUP], levels[GROUP];
  float peak, lowest, highest;

  DEVICE void find_extremes() {
    peak = 0.0f, lowest = highest = values[0];
    EACH {
      peak = fabsf(values[i]) > fabsf(peak) ? values[i] : peak;
      lowest = values[i] < lowest ? values[i] : lowest;
      highest = values[i] > highest ? values[i] : highest;
    }
  }

  DEVICE void weigh(const float* importance) {
    float squares = 0.0f;
    EACH squares += values[i] * values[i];
    float factor = inverse(squares) * (EMPHASIS * GROUP);
    EACH weights[i] = values[i] * values[i] * factor + 1.0f;
    if (importance) EACH weights[i] *= __ldg(importance + i);
  }

  DEVICE Group round_plainly() {
    float base = SHIFTED ? lowest : 0.0f;
    float step = SHIFTED       ? (highest - lowest) / HIGH
                 : LOW == -HIGH ? fabsf(across_block<false>(peak)) / HIGH
                                : peak / LOW;
    float per_step = inverse(step);
    EACH {
      float scaled = (values[i] - base) * per_step;
      levels[i] = LOW == -HIGH ? truncf(scaled + copysignf(0.49999997f, scaled))
                               : fminf(truncf(scaled + (0.5f - LOW)) + LOW, HIGH);
    }
    return unscaled(step, base);
  }

  DEVICE Line fit_line(float per_step, float from, float total_weight, float total_value) const {
    float sum = 0.0f, squares = 0.0f, products = 0.0f;
    EACH {
      float level = nearest_level((values[i] - from) * per_step), weighted = weights[i] * level;
      sum += weighted;
      squares += weighted * level;
      products += weighted * values[i];
    }
    float step = products * inverse(squares);
    Line through_zero = {step, 0.0f, step * products};
    if (!SHIFTED) return through_zero;
    float determinant = total_weight * squares - sum * sum;
    step = (total_weight * products - total_value * sum) * inverse(determinant);
    float base = (squares * total_value - sum * products) * inverse(determinant);
    bool is_sound = determinant > total_weight * squares * 1e-4f && (SCALED ? base <= 0.0f : base == base);
    return better(through_zero, {step, base, is_sound ? step * products + base * total_value : 0.0f});
  }

  DEVICE Line best_line() const {
    float base = !SHIFTED ? 0.0f : SCALED ? fminf(lowest, 0.0f) : lowest;
    float span = SHIFTED ? highest - base : peak, per_span = inverse(span);
    float total_weight = 0.0f, total_value = 0.0f;
    EACH total_weight += weights[i], total_value += weights[i] * values[i];
    Line best = {span / REACHES[0], base, 0.0f};
#pragma unroll 1
    for (int index = 0; index < CANDIDATES; index++) {
      best = better(best, fit_line(per_span * REACHES[index], base, total_weight, total_value));
    }
    if (CANDIDATES == 1) return best;
    return better(best, fit_line(inverse(best.step), best.base, total_weight, total_value));
  }

  DEVICE float error(Group group) const {
    float step = group.d * group.scale, offset = group.dmin * group.min;
    float per_step = inverse(step), sum = 0.0f;
    EACH {
      float shifted = values[i] + offset, error = shifted - step * nearest_level(shifted * per_step);
      sum += weights[i] * error * error;
    }
    return sum;
  }

  DEVICE Group scaled(Line line) const {
    float end = SCALE_LOW < 0.0f ? SCALE_LOW : SCALE_HIGH;
    float d = to_f16(across_block<false>(line.step) / end) + 0.0f;
    float dmin = to_f16(fabsf(across_block<false>(line.base)) / fabsf(end));
    Group nearest = {d, dmin, round_within(line.step * inverse(d), SCALE_LOW, SCALE_HIGH),
                     round_within(-line.base * inverse(dmin), SCALE_LOW, SCALE_HIGH)};
    if (CANDIDATES == 1) return nearest;
    Group best = nearest;
    float least = __int_as_float(0x7f800000);
    auto change = [](int index) { return index == 0 ? 0.0f : index == 1 ? -1.0f : 1.0f; };
#pragma unroll 1
    for (int index = 0; index < (SHIFTED ? 9 : 3); index++) {
      Group tried = {d, dmin, round_within(nearest.scale + change(index % 3), SCALE_LOW, SCALE_HIGH),
                     round_within(nearest.min + change(index / 3), SCALE_LOW, SCALE_HIGH)};
      float found = error(tried);
      if (found < least) best = tried, least = found;
    }
    return best;
  }

  DEVICE Group power_of_two() const {
    float power = __uint_as_float(__float_as_uint(peak) & 0x7f800000);
    Group best = {fmaxf(power / REACHES[0], LEAST_POWER), 0.0f, 1.0f, 1.0f};
    float least = error(best);
#pragma unroll 1
    for (int index = 1; index < CANDIDATES; index++) {
      Group tried = {fmaxf(power / REACHES[index], LEAST_POWER), 0.0f, 1.0f, 1.0f};
      float found = error(tried);
      if (found < least) best = tried, least = found;
    }
    return best;
  }

#ifdef EACH_ENTRY
  // In `codebook.cu`, which only the types that have one are compiled with.
  DEVICE Group search_codebook();
#endif

  DEVICE float ternary_step() const {
    float step = 0.0f;
    for (int round = 0; round <= TERNARY_ROUNDS; round++) {
      float above = 0.0f, below = 0.0f;
      EACH {
        float magnitude = fabsf(values[i]);
        float counted = round == 0 ? magnitude : magnitude > step * 0.5f ? weights[i] : 0.0f;
        above += counted * magnitude;
        below += counted;
      }
      step = across_block<true>(above) * inverse(across_block<true>(below));
    }
    return step;
  }

  DEVICE Group search() {
#ifdef EACH_ENTRY
    return search_codebook();
#endif
    Group group;
    if (LEVELS == Levels::Ternary) {
      group = unscaled(ternary_step(), 0.0f);
    } else if (LEVELS == Levels::E2m1) {
      group = power_of_two();
    } else {
      Line line = best_line();
      group = SCALED ? scaled(line) : unscaled(line.step + 0.0f, line.base + 0.0f);
    }
    float per_step = inverse(group.d * group.scale), offset = group.dmin * group.min;
    EACH levels[i] = nearest_level((values[i] + offset) * per_step);
    return group;
  }
};

// Threads past the end take part in the shuffles, and touch no memory.
DEVICE void encode(const Arguments& arguments, u32 index, const u8* input, u32* levels, Group* groups,
                   const float* importance, Meter& meter) {
  bool is_live = index < arguments.groups;
  Tile tile;
#pragma unroll
  for (int first = 0; first < GROUP; first += UNIT) {
    Unit unit = load_floats<INPUT>(input, index * GROUP + first, is_live ? UNIT : 0);
#pragma unroll
    for (int i = 0; i < UNIT; i++) tile.values[first + i] = unit.at[i];
  }
  tile.find_extremes();
  u32 length = arguments.importance_length;
  if (!PLAIN) tile.weigh(length ? importance + index * GROUP % length : nullptr);
  Group group = PLAIN ? tile.round_plainly() : tile.search();
  if (!is_live) return;
  groups[index] = group;
  u32 word = 0;
  EACH {
    float output = group.d * group.scale * tile.levels[i] - group.dmin * group.min;
    meter.add(tile.values[i], output);
    meter.count_sign(output);
    word = word >> 8 | __float_as_uint(tile.levels[i] + ROUNDER) << 24;
    if (i % 4 == 3) levels[(index * GROUP + i) / 4] = word;
  }
}

// Here a thread takes four weights, so that a warp's stores leave no gaps.
DEVICE void decode(u32 index, const char4* levels, u8* output, const Group* groups, Meter& meter) {
  Group group = groups[index / (GROUP / 4)];
  char4 packed = levels[index];
  signed char four[] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
  for (int i = 0; i < 4; i++) {
    float exact = group.d * group.scale * four[i] - group.dmin * group.min, stored = exact;
    if (INPUT == Float::F32) {
      ((float*)output)[4 * index + i] = exact;
    } else {
      stored = widen<INPUT>(((u16*)output)[4 * index + i] = narrow<INPUT>(exact));
    }
    meter.add(exact, stored);
    meter.count_sign(stored);
  }
}

// INPUT is the float type on either side.
extern "C" __global__ void __launch_bounds__(THREADS)
    run(Arguments arguments, const u8* input, u8* output, Group* groups, const void*, const void*,
        double* totals, const float* importance) {
  Meter meter;
  u32 count = ENCODES ? arguments.groups : arguments.groups * (GROUP / 4);
  for (u32 first = blockIdx.x * THREADS; first < count; first += gridDim.x * THREADS) {
    u32 index = first + threadIdx.x;
    if (ENCODES) encode(arguments, index, input, (u32*)output, groups, importance, meter);
    else if (index < count) decode(index, (const char4*)input, output, groups, meter);
  }
  meter.publish(totals);
}
