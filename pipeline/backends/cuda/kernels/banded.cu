// A banded matrix along the middle one of three axes. Each thread sums one element of the result.
//
//   Index      an unsigned type that can count the result's elements
//   SKIPS_NAN  whether NaN is read as 0
//   COUNTS     whether any other value is read as 1

struct Layout { i64 size, length, inner, rows, taps; };

extern "C" __global__ void __launch_bounds__(THREADS)
NAME(ARRAYS, const Layout layout, const i64* __restrict__ starts, const Real* __restrict__ weights) {
  const Index at = Index(blockIdx.x) * THREADS + threadIdx.x;
  if (at >= layout.size) return;
  const Index line = at / Index(layout.inner), x = at - line * Index(layout.inner);
  const Index outer = line / Index(layout.rows), row = line - outer * Index(layout.rows);

  const int taps = layout.taps;
  const In* from = in + (outer * layout.length + starts[row]) * layout.inner + x;
  weights += row * Index(taps);
  Real sum = 0;
#pragma unroll 4
  for (int tap = 0; tap < taps; ++tap, from += layout.inner) {
    const Real value = to_float<Real>(*from);
    sum = multiply_add(weights[tap], SKIPS_NAN && value != value ? 0 : COUNTS ? 1 : value, sum);
  }
  out[at] = sum;
}
