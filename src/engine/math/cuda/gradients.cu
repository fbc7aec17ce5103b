// The kernels of the backward pass. `math/gradients.rs` says what they compute.

// A block for each row.
KERNEL(loss_gradient, const float* rows, u32 count, const u32* labels, float* output) {
  const float* logits = rows + u64(blockIdx.x) * count;
  float top = largest(logits, count);
  float total = 0.0f;
  EACH_LOGIT total += expf(logits[i] - top);
  float share = 1.0f / across_block(total, Sum());
  u32 label = labels[blockIdx.x];
  EACH_LOGIT output[u64(blockIdx.x) * count + i] = expf(logits[i] - top) * share - (i == label ? 1.0f : 0.0f);
}

// Mirrors `Unary::derivative`.
DEVICE float derivative(Unary function, float parameter, float x) {
  float sigmoid = apply(Unary::Sigmoid, 0.0f, x);
  switch (function) {
    case Unary::Silu: return sigmoid * (1.0f + x * (1.0f - sigmoid));
    case Unary::Gelu: {
      float bounded = tanhf(0.7978846f * (x + 0.044715f * x * x * x));
      return 0.5f * (1.0f + bounded + x * (1.0f - bounded * bounded) * 0.7978846f * (1.0f + 0.134145f * x * x));
    }
    case Unary::ReluSquared: return 2.0f * fmaxf(x, 0.0f);
    case Unary::Sigmoid: return sigmoid * (1.0f - sigmoid);
    case Unary::Tanh: return 1.0f - tanhf(x) * tanhf(x);
    case Unary::Softplus: return sigmoid;
    case Unary::Exp: return expf(x);
    case Unary::SignedSqrt: return fabsf(x) < 1e-6f ? 0.0f : 0.5f / sqrtf(fabsf(x));
    case Unary::Scale: return parameter;
    case Unary::AtLeast: return x >= parameter ? 1.0f : 0.0f;
    case Unary::AtMost: return x <= parameter ? 1.0f : 0.0f;
    case Unary::Reciprocal: return -1.0f / (x * x);
    case Unary::ExactGelu: return 0.5f * (1.0f + erff(0.70710678f * x) + 0.7978846f * x * expf(-0.5f * x * x));
    default: return 1.0f;
  }
}

KERNEL(function_gradient, float* gradient, const float* values, Unary function, float parameter) {
  THREAD_OR_RETURN(index);
  gradient[index] *= derivative(function, parameter, values[index]);
}

// A warp for each row of attention's weights, of whose `cols` the first `seen` are in use. It turns the gradient of the
// weights into that of the products of queries and keys.
KERNEL(softmax_gradient, float* gradient, const float* weights, u32 cols, u32 seen, float scale) {
  THREAD_OR_RETURN(index);
  float* own = gradient + index / 32 * cols;
  const float* shares = weights + index / 32 * cols;
  float mean = 0.0f;
  for (u32 i = index % 32; i < seen; i += 32) mean = fmaf(shares[i], own[i], mean);
  mean = across_warp(mean, Sum());
  for (u32 i = index % 32; i < seen; i += 32) own[i] = shares[i] * (own[i] - mean) * scale;
}

DEVICE float weight_at(const void* weights, bool is_bf16, u64 at) {
  return is_bf16 ? widen<Float::Bf16>(((const u16*)weights)[at]) : ((const float*)weights)[at];
}

// A warp for each group of weights. Mirrors `AdamStep::apply`.
KERNEL(tune_scales, const void* weights, u32 is_bf16, u64 group, float3* states, const float* gradient, float rate,
       float first_kept, float second_kept) {
  THREAD_OR_RETURN(index);
  u64 first = index / 32 * group;
  float slope = 0.0f;
#pragma unroll 4
  for (u64 at = first + index % 32; at < first + group; at += 32) slope += weight_at(weights, is_bf16, at) * gradient[at];
  slope = across_warp(slope, Sum());
  if (index % 32 > 0) return;
  float3 state = states[index / 32];
  state.y = first_kept * state.y + (1.0f - first_kept) * slope;
  state.z = second_kept * state.z + (1.0f - second_kept) * slope * slope;
  state.x -= rate * state.y / (sqrtf(state.z) + 1e-20f);
  states[index / 32] = state;
}

// A warp for each group of weights. `output` has their type.
KERNEL(apply_scales, const void* __restrict__ weights, u32 is_bf16, u64 group, const float3* states,
       void* __restrict__ output) {
  THREAD_OR_RETURN(index);
  u64 first = index / 32 * group;
  float factor = 1.0f + states[index / 32].x;
#pragma unroll 4
  for (u64 at = first + index % 32; at < first + group; at += 32) {
    float value = weight_at(weights, is_bf16, at) * factor;
    if (is_bf16) ((u16*)output)[at] = narrow<Float::Bf16>(value);
    else ((float*)output)[at] = value;
  }
}
