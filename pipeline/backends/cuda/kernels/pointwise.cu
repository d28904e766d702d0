// out = scale * in + offset, then the fused steps and the conversion.
//
//   THREADS    threads in a block
//   PACK       elements in one access; above 1, both arrays are aligned to it
//   PACKS      accesses that a thread has in flight

extern "C" __global__ void __launch_bounds__(THREADS)
NAME(const In* __restrict__ in, Out* __restrict__ out, u64* tally, const Affines affines,
     const i64 size, const Sum scale, const Sum offset) {
  const i64 first = (i64(blockIdx.x) * PACKS * THREADS + threadIdx.x) * PACK;
  Finisher finish;

  Pack<In, PACK> packs[PACKS];
#pragma unroll
  for (int p = 0; p < PACKS; ++p) {
    const i64 at = first + p * THREADS * PACK;
    if (at + PACK <= size) packs[p].load(in + at);
  }

#pragma unroll
  for (int p = 0; p < PACKS; ++p) {
    const i64 at = first + p * THREADS * PACK;
    if (at + PACK <= size) {
      Sum values[PACK];
      Out results[PACK];
      packs[p].unpack(values);
#pragma unroll
      for (int i = 0; i < PACK; ++i)
        results[i] = finish(multiply_add(values[i], scale, offset), affines);
      Pack<Out, PACK>::store(out + at, results);
    } else {
#pragma unroll 1
      for (i64 i = at; i < size; ++i)
        out[i] = finish(multiply_add(to_float<Sum>(in[i]), scale, offset), affines);
    }
  }
  finish.report(tally);
}
