// Mirrors `math/elementwise.rs`. `function_code` in `launch.rs` gives these numbers.
enum class Unary : u32 {
  Identity, Silu, Gelu, ReluSquared, Sigmoid, Tanh, Softplus, Exp, SignedSqrt, Scale, Shift, AtLeast, AtMost,
  Reciprocal, ExactGelu
};

DEVICE float apply(Unary function, float parameter, float x) {
  switch (function) {
    case Unary::Silu: return x / (1.0f + expf(-x));
    case Unary::Gelu: return 0.5f * x * (1.0f + tanhf(0.7978846f * (x + 0.044715f * x * x * x)));
    case Unary::ReluSquared: return x < 0.0f ? 0.0f : x * x;
    case Unary::Sigmoid: return 1.0f / (1.0f + expf(-x));
    case Unary::Tanh: return tanhf(x);
    case Unary::Softplus: return x > 20.0f ? x : log1pf(expf(x));
    case Unary::Exp: return expf(x);
    case Unary::SignedSqrt: return x == 0.0f || x != x ? x : copysignf(sqrtf(fmaxf(fabsf(x), 1e-6f)), x);
    case Unary::Scale: return x * parameter;
    case Unary::Shift: return x + parameter;
    case Unary::AtLeast: return x < parameter ? parameter : x;
    case Unary::AtMost: return x > parameter ? parameter : x;
    case Unary::Reciprocal: return 1.0f / x;
    case Unary::ExactGelu: return 0.5f * x * (1.0f + erff(0.70710678f * x));
    default: return x;
  }
}

// `other` may be null. Each of its `count` values serves a run, and then they begin again.
KERNEL(elementwise, float* values, u64 length, Unary function, float parameter, const float* other, u64 count, u64 run,
       u32 multiplies) {
  THREAD_OR_RETURN(index);
  u64 first = index * VALUES_PER_THREAD;
  Values own = load_values(values, first, length), operands = {};
  if (other && count == length) operands = load_values(other, first, length);
#pragma unroll
  for (int i = 0; i < VALUES_PER_THREAD; i++) {
    own.at[i] = apply(function, parameter, own.at[i]);
    if (!other) continue;
    float operand = count == length ? operands.at[i] : other[(first + i) / run % count];
    own.at[i] = multiplies ? own.at[i] * operand : own.at[i] + operand;
  }
  store_values(values, first, length, own);
}
