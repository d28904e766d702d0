// The bilateral filter, a thread for each pixel. It averages differences from the centre, which
// keeps its accuracy on a bright image.
//
//   HOLES      whether a NaN is left out

#include "window.cuh"

INLINE f32 power_of_two(f32 x) {
  f32 y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

INLINE f64 power_of_two(f64 x) { return exp2(x); }

// A tap's weight is 2 ** (log_weights[k] - (scale * difference) ** 2).
extern "C" __global__ void __launch_bounds__(THREADS)
NAME(ARRAYS, const Axes axes, const i64 size, TAP_TABLES, const Sum* __restrict__ log_weights,
     const Sum scale, const Sum cval) {
  const i64 at = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (at >= size) return;
  const Taps taps{positions, offsets, count, mode};
  const Window window(axes, taps, at);
  const Sum centre = to_float<Sum>(in[window.source(count / 2)]);
  Sum shift = 0, mass = 0;
  window.each(in, cval, [](In x) { return to_float<Sum>(x); }, [&](int k, Sum x) {
    if (HOLES && x != x) return;
    const Sum difference = multiply_add(centre, Sum(-1), x);
    const Sum scaled = multiply_add(difference, scale, Sum(0));
    const Sum weight = power_of_two(multiply_add(-scaled, scaled, log_weights[k]));
    shift = multiply_add(weight, difference, shift);
    mass = multiply_add(weight, Sum(1), mass);
  });
  Finisher finish;
  out[at] = finish(multiply_add(shift, 1 / mass, centre), constants, other_at(other, at));
  finish.report(tally);
}
