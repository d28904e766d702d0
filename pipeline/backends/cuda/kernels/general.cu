// Correlation with any window in any number of dimensions. Nothing about the window is compiled
// in. A thread sums several pixels, so that they share the loads of the taps.
//
//   PIXELS     pixels for each thread

#include "window.cuh"

__device__ __noinline__ Sum sum_at_edge(const In* __restrict__ in, const Axes axes, const Taps taps,
                                        i64 at, const Sum* __restrict__ weights, Sum cval) {
  Sum sum = 0;
  Window(axes, taps, at).each_at_edge([&](int k, i64 source) {
    sum = multiply_add(weights[k], source < 0 ? cval : to_float<Sum>(in[source]), sum);
  });
  return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS)
NAME(ARRAYS, const Axes axes, const i64 size, TAP_TABLES, const Sum* __restrict__ weights,
     const Sum cval) {
  const Taps taps{positions, offsets, count, mode};
  const i64 first = i64(blockIdx.x) * PIXELS * THREADS + threadIdx.x;

  const In* corners[PIXELS];
  bool inside[PIXELS], any_inside = false;
#pragma unroll
  for (int p = 0; p < PIXELS; ++p) {
    const Window window(axes, taps, first + p * THREADS);
    inside[p] = window.inside && first + p * THREADS < size;
    // Windows that cross an edge read the array's start instead, which is safe if any window fits.
    corners[p] = in + (inside[p] ? window.offset : 0);
    any_inside |= inside[p];
  }

  Sum sums[PIXELS] = {};
  if (any_inside) {
#pragma unroll 4
    for (int k = 0; k < count; ++k) {
      const i64 offset = offsets[k];
      const Sum weight = weights[k];
#pragma unroll
      for (int p = 0; p < PIXELS; ++p)
        sums[p] = multiply_add(weight, to_float<Sum>(corners[p][offset]), sums[p]);
    }
  }

  Finisher finish;
#pragma unroll
  for (int p = 0; p < PIXELS; ++p) {
    const i64 at = first + p * THREADS;
    if (at >= size) break;
    if (!inside[p]) sums[p] = sum_at_edge(in, axes, taps, at, weights, cval);
    out[at] = finish(sums[p], constants, other_at(other, at));
  }
  finish.report(tally);
}
