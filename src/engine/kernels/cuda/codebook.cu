// Searches a codebook. Every operation mirrors `cpu/blocks/codebook.rs`, in the same order.
//
// The entries are spelled out as code, so the compiler shares the sums that they have in common and
// keeps them in registers. That stands for the CPU's tables.

constexpr int LARGEST_CODE = 15;

template <u32 DIGITS, int FIRST> DEVICE float half_cost(const float (&costs)[WIDTH][MAGNITUDE_COUNT]) {
  float sum = costs[FIRST][DIGITS & 15] + costs[FIRST + 1][DIGITS >> 4 & 15];
  if constexpr (WIDTH == 8) sum = sum + costs[FIRST + 2][DIGITS >> 8 & 15] + costs[FIRST + 3][DIGITS >> 12];
  return sum;
}

DEVICE u32 nearest_entry(const float* wanted, const float* weights, float step) {
  float costs[WIDTH][MAGNITUDE_COUNT];
#pragma unroll
  for (int place = 0; place < WIDTH; place++) {
#pragma unroll
    for (int digit = 0; digit < MAGNITUDE_COUNT; digit++) {
      float error = wanted[place] - step * MAGNITUDES[digit];
      costs[place][digit] = weights[place] * error * error;
    }
  }
  u32 best = 0xffffffffu;
#define TRY(entry, digits) { \
    float cost = half_cost<digits % (1u << 2 * WIDTH), 0>(costs) + half_cost<digits / (1u << 2 * WIDTH), WIDTH / 2>(costs); \
    u32 key = (__float_as_uint(cost) & ~ENTRY_MASK) | entry; \
    best = key < best ? key : best; \
  }
  EACH_ENTRY(TRY)
  return best;
}

DEVICE Group Tile::search_codebook() {
  // Until the entries are known, `levels` holds the signs.
#pragma unroll
  for (int first = 0; first < GROUP; first += VECTOR) {
    float product = 1.0f, least = __int_as_float(0x7f800000);
    int cheapest = first;
#pragma unroll
    for (int i = first; i < first + VECTOR; i++) {
      levels[i] = values[i] < 0.0f ? -1.0f : 1.0f;
      product *= levels[i];
      float cost = weights[i] * fabsf(values[i]);
      if (cost < least) least = cost, cheapest = i;
    }
    if (EVEN_SIGNS) levels[cheapest] *= product;
  }
  float wanted[GROUP], squares = 0.0f;
  EACH wanted[i] = values[i] * levels[i], squares += values[i] * values[i];
  float guess = sqrtf(squares / GROUP) * GUESS[0] + fabsf(peak) * GUESS[1];
  float least_step = across_block<false>(guess) / (2 * LARGEST_CODE + 1);
  float middle = round_within(guess * inverse(least_step) * 0.5f - 0.5f, -FIRST_CHANGE, LARGEST_CODE - max(LAST_CHANGE, 0));

  u32 best[GROUP / WIDTH] = {};
  float multiple = 1.0f, least = __int_as_float(0x7f800000);
#pragma unroll 1
  for (int change = FIRST_CHANGE; change <= LAST_CHANGE; change++) {
    float tried = (middle + change) * 2.0f + 1.0f, error = 0.0f;
    u32 found[GROUP / WIDTH];
#pragma unroll 1
    for (int index = 0; index < GROUP / WIDTH; index++) {
      found[index] = nearest_entry(wanted + index * WIDTH, weights + index * WIDTH, least_step * tried);
      error += __uint_as_float(found[index] & ~ENTRY_MASK);
    }
    if (error < least) {
      multiple = tried, least = error;
      for (int index = 0; index < GROUP / WIDTH; index++) best[index] = found[index];
    }
  }
  EACH levels[i] *= MAGNITUDES[ENTRIES[best[i / WIDTH] & ENTRY_MASK] >> 4 * (i % WIDTH) & 15];

  float scale = multiple * SCALE_UNIT, products = 0.0f;
  squares = 0.0f;
  EACH {
    float scaled = scale * levels[i];
    products += weights[i] * scaled * values[i];
    squares += weights[i] * scaled * scaled;
  }
  products = across_block<true>(products);
  return {to_f16(products * inverse(across_block<true>(squares))), 0.0f, scale, 1.0f};
}
