// Kernels with a thread block for each row of logits.

struct Score {
  float kl_divergence, agreement, negative_log_likelihood[2];
};

#define EACH_LOGIT _Pragma("unroll 8") for (u32 i = threadIdx.x; i < count; i += THREADS)

DEVICE float largest(const float* logits, u32 count) {
  float top = LOWEST;
  EACH_LOGIT top = fmaxf(top, logits[i]);
  return across_block(top, Max());
}

// Picks a thread, and then one of that thread's tokens.
KERNEL(sample, const float* rows, u32 count, const float* chances, u32* tokens) {
  __shared__ float shares[THREADS];
  const float* logits = rows + u64(blockIdx.x) * count;
  float top = largest(logits, count), share = 0.0f;
  EACH_LOGIT share += expf(logits[i] - top);
  shares[threadIdx.x] = share;
  float rest = across_block(share, Sum()) * chances[blockIdx.x];
  if (threadIdx.x > 0) return;
  u32 token = 0;
  while (token + 1 < min(count, u32(THREADS)) && rest >= shares[token]) rest -= shares[token++];
  while (token + THREADS < count && (rest -= expf(logits[token] - top)) >= 0.0f) token += THREADS;
  tokens[blockIdx.x] = token;
}

KERNEL(score, const float* original, const float* result, u32 count, const u32* next, Score* scores) {
  const float* logits[2] = {original + u64(blockIdx.x) * count, result + u64(blockIdx.x) * count};
  float tops[2] = {largest(logits[0], count), largest(logits[1], count)};
  double totals[2] = {}, gap = 0.0;
  // Counted from the end, so that the largest is the first.
  u32 favourites[2] = {};
  EACH_LOGIT {
    float shifted[2] = {logits[0][i] - tops[0], logits[1][i] - tops[1]};
    gap += double(expf(shifted[0])) * (shifted[0] - shifted[1]);
    for (int model = 0; model < 2; model++) {
      totals[model] += expf(shifted[model]);
      if (shifted[model] == 0.0f) favourites[model] = max(favourites[model], count - i);
    }
  }
  Score score;
  for (int model = 0; model < 2; model++) {
    totals[model] = across_block(totals[model], Sum());
    favourites[model] = across_block(favourites[model], Max());
    score.negative_log_likelihood[model] = float(log(totals[model])) + tops[model] - logits[model][next[blockIdx.x]];
  }
  score.kl_divergence = across_block(gap, Sum()) / totals[0] + log(totals[1] / totals[0]);
  score.agreement = favourites[0] == favourites[1];
  if (threadIdx.x == 0) scores[blockIdx.x] = score;
}
