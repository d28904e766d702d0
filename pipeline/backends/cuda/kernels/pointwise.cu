// out = scale * in + offset, then the fused steps and the conversion.
//
//   PACK       elements in one access; above 1, all arrays are aligned to it
//   PACKS      accesses that a thread has in flight
//   UNFUSED    whether the product is rounded before the offset is added, as NumPy and GDAL do it

INLINE Sum scaled(Sum value, Sum scale, Sum offset) {
  if constexpr (UNFUSED) return __dadd_rn(__dmul_rn(value, scale), offset);
  else return multiply_add(value, scale, offset);
}

extern "C" __global__ void __launch_bounds__(THREADS)
NAME(ARRAYS, const i64 size, const Sum scale, const Sum offset) {
  const i64 first = (i64(blockIdx.x) * PACKS * THREADS + threadIdx.x) * PACK;
  Finisher finish;

  Pack<In, PACK> packs[PACKS];
  Pack<Other, PACK> others[PACKS] = {};
#pragma unroll
  for (int p = 0; p < PACKS; ++p) {
    const i64 at = first + p * THREADS * PACK;
    if (at + PACK <= size) packs[p].load(in + at);
    if (at + PACK <= size && BLENDS) others[p].load(other + at);
  }

#pragma unroll
  for (int p = 0; p < PACKS; ++p) {
    const i64 at = first + p * THREADS * PACK;
    if (at + PACK <= size) {
      Sum values[PACK];
      Out results[PACK];
      Real blended[PACK];
      packs[p].unpack(values);
      others[p].unpack(blended);
#pragma unroll
      for (int i = 0; i < PACK; ++i)
        results[i] = finish(scaled(values[i], scale, offset), constants, blended[i]);
      Pack<Out, PACK>::store(out + at, results);
    } else {
#pragma unroll 1
      for (i64 i = at; i < size; ++i)
        out[i] = finish(scaled(to_float<Sum>(in[i]), scale, offset), constants, other_at(other, i));
    }
  }
  finish.report(tally);
}
