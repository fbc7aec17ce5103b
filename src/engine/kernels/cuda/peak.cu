// Finds the largest magnitude among floats. Mirrors `FloatReader::peak_of`.

// The peak's bits go into the first word of the totals. Magnitudes order as their bits do, with NaN last.
extern "C" __global__ void __launch_bounds__(THREADS)
run(u32 count, const u8* __restrict__ input, u8*, float*, signed char*, float*, double* totals, const float*) {
  u32 top = 0;
  for (u32 index = blockIdx.x * THREADS + threadIdx.x; index < count; index += gridDim.x * THREADS) {
    float value = INPUT == Float::F32 ? ((const float*)input)[index] : widen<INPUT>(((const u16*)input)[index]);
    top = max(top, __float_as_uint(value) & 0x7fffffffu);
  }
  for (int distance = 16; distance > 0; distance /= 2) top = max(top, __shfl_xor_sync(FULL_WARP, top, distance));
  if (threadIdx.x % 32 == 0) atomicMax((u32*)totals, top);
}
