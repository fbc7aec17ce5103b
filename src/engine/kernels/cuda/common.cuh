// What all kernels share: float conversion, and the error sums.
//
// Names in capitals that no file here defines are constants of the scheme, from `program.rs`.
// Contraction is off, so a fused multiply-add happens only where `fmaf` is written.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define DEVICE __device__ __forceinline__

enum class Float { F32, F16, Bf16 };
enum class Global { None, Multiply, Divide };
enum class Rule { MinMax, SignedPeak, AbsMean, SharedExponent, Ternary };
enum class Levels { Signed, Shifted, Uneven, Ternary, Codebook, E2m1 };
enum class Threshold { Optimal, AbsMax, AbsMean, Percentile, MeanStd, Manual };

SCHEME_CONSTANTS

// A thread works on a UNIT of neighbouring weights, 8 or 4. Unless codes straddle bytes, those of a
// unit fill 1, 2, 4 or 8 of them.
constexpr bool STRADDLES = 8 % STORED_BITS != 0;
constexpr int UNIT_BYTES = UNIT * STORED_BITS / 8;
constexpr u32 FULL_WARP = 0xffffffffu;

struct Unit {
  float at[UNIT];
};

template <Float TYPE> DEVICE float widen(u16 bits) {
  if (TYPE == Float::Bf16) return __uint_as_float(u32(bits) << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

template <Float TYPE> DEVICE u16 narrow(float value) {
  if (TYPE == Float::Bf16) {
    u32 bits = __float_as_uint(value);
    return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  }
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Reads `count` floats from element `first` on, and zeros after them. When ALIGNED, `first` is a
// multiple of UNIT and `count` is UNIT or 0.
template <Float TYPE> DEVICE Unit load_floats(const u8* __restrict__ input, u32 first, int count) {
  Unit unit = {};
  if (!ALIGNED) {
#pragma unroll
    for (int i = 0; i < UNIT; i++) {
      if (i >= count) break;
      unit.at[i] = TYPE == Float::F32 ? ((const float*)input)[first + i]
                                      : widen<TYPE>(((const u16*)input)[first + i]);
    }
  } else if (TYPE == Float::F32) {
#pragma unroll
    for (int i = 0; i < UNIT; i += 4) {
      float4 four = {};
      if (count > 0) four = __ldg((const float4*)((const float*)input + first + i));
      unit.at[i] = four.x, unit.at[i + 1] = four.y, unit.at[i + 2] = four.z, unit.at[i + 3] = four.w;
    }
  } else {
    const u16* source = (const u16*)input + first;
    uint4 loaded = {};
    if (count > 0 && UNIT == 8) loaded = __ldg((const uint4*)source);
    if (count > 0 && UNIT == 4) *(uint2*)&loaded = __ldg((const uint2*)source);
    u32 pairs[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
    for (int i = 0; i < UNIT / 2; i++) {
      unit.at[2 * i] = widen<TYPE>(u16(pairs[i]));
      unit.at[2 * i + 1] = TYPE == Float::Bf16 ? __uint_as_float(pairs[i] & 0xffff0000u)
                                               : widen<TYPE>(u16(pairs[i] >> 16));
    }
  }
  return unit;
}

// The slots of the totals that a launch returns. Mirrors `Totals` in `lane.rs`.
enum Total {
  MAX_ERROR, ABS_ERROR, SQUARED_ERROR, SQUARED_ORIGINAL, SQUARED_OUTPUT,
  POSITIVE, NEGATIVE, FLOORED, SATURATED, TOTALS
};

// One thread's sums. Counts are floats too: a thread sees far fewer than 2^24 weights.
struct Meter {
  float sums[TOTALS] = {};

  DEVICE void add(float original, float output) {
    float error = fabsf(original - output);
    sums[MAX_ERROR] = fmaxf(sums[MAX_ERROR], error);
    sums[ABS_ERROR] += error;
    sums[SQUARED_ERROR] = fmaf(error, error, sums[SQUARED_ERROR]);
    sums[SQUARED_ORIGINAL] = fmaf(original, original, sums[SQUARED_ORIGINAL]);
    sums[SQUARED_OUTPUT] = fmaf(output, output, sums[SQUARED_OUTPUT]);
  }

  DEVICE void count_sign(float output) {
    if (output > 0.0f) sums[POSITIVE] += 1.0f;
    if (output < 0.0f) sums[NEGATIVE] += 1.0f;
  }

  // Every thread of the thread block has to call this.
  DEVICE void publish(double* totals) const {
    __shared__ double by_warp[THREADS / 32][TOTALS];
#pragma unroll
    for (int slot = 0; slot < TOTALS; slot++) {
      double sum = sums[slot];
      for (int distance = 16; distance > 0; distance /= 2) {
        double other = __shfl_xor_sync(FULL_WARP, sum, distance);
        sum = slot == MAX_ERROR ? fmax(sum, other) : sum + other;
      }
      if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32][slot] = sum;
    }
    __syncthreads();
    int slot = threadIdx.x;
    if (slot >= TOTALS) return;
    double sum = 0.0;
    for (int warp = 0; warp < THREADS / 32; warp++) {
      sum = slot == MAX_ERROR ? fmax(sum, by_warp[warp][slot]) : sum + by_warp[warp][slot];
    }
    // Doubles that are not negative order as their bits do.
    if (slot == MAX_ERROR) atomicMax((u64*)totals, u64(__double_as_longlong(sum)));
    else atomicAdd(totals + slot, sum);
  }
};
