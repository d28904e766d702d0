// Correlation with any window in any number of dimensions. Nothing about the window is compiled
// in. A thread sums several pixels, so that they share the loads of the taps.
//
//   THREADS    threads in a block
//   PIXELS     pixels for each thread
//   DIMS       axes, after unfiltered neighbours are merged

struct Axis { i64 length, first, out, taps; };  // `first` is where out[0] has its first tap
struct Axes { Axis of[DIMS]; };

// The pixel at flat index `at`, with each tap put through the edge mode.
__device__ __noinline__ Sum sum_at_edge(const In* __restrict__ in, const Axes axes, i64 at,
                                        const i32* __restrict__ positions,
                                        const Sum* __restrict__ weights, int taps, Mode mode,
                                        Sum cval) {
  i64 corner[DIMS];
#pragma unroll
  for (int d = DIMS - 1; d >= 0; --d) {
    corner[d] = at % axes.of[d].out + axes.of[d].first;
    at /= axes.of[d].out;
  }
  Sum sum = 0;
  for (int k = 0; k < taps; ++k) {
    i64 source = 0;
    bool outside = false;
#pragma unroll
    for (int d = 0; d < DIMS; ++d) {
      const i64 length = axes.of[d].length;
      const i64 index = source_index(corner[d] + positions[i64(k) * DIMS + d], length, mode);
      outside |= index < 0;
      source = source * length + index;
    }
    sum = multiply_add(weights[k], outside ? cval : to_float<Sum>(in[source]), sum);
  }
  return sum;
}

// Tap k lies at positions[k] in the window, which is offsets[k] elements from the window's corner.
extern "C" __global__ void __launch_bounds__(THREADS)
NAME(const In* __restrict__ in, Out* __restrict__ out, u64* tally, const Affines affines,
     const Axes axes, const i64 size, const i32* __restrict__ positions,
     const i64* __restrict__ offsets, const Sum* __restrict__ weights, const int taps,
     const Mode mode, const Sum cval) {
  const i64 first = i64(blockIdx.x) * PIXELS * THREADS + threadIdx.x;

  const In* corners[PIXELS];
  bool inside[PIXELS], any_inside = false;
#pragma unroll
  for (int p = 0; p < PIXELS; ++p) {
    i64 rest = first + p * THREADS, corner = 0, stride = 1;
    inside[p] = rest < size;
#pragma unroll
    for (int d = DIMS - 1; d >= 0; --d) {
      const Axis axis = axes.of[d];
      const i64 index = (d ? rest % axis.out : rest) + axis.first;
      rest /= axis.out;
      inside[p] &= index >= 0 && index + axis.taps <= axis.length;
      corner += index * stride;
      stride *= axis.length;
    }
    // If any window fits, so does the one at the array's start: a safe place for the others.
    corners[p] = in + (inside[p] ? corner : 0);
    any_inside |= inside[p];
  }

  Sum sums[PIXELS] = {};
  if (any_inside) {
#pragma unroll 4
    for (int k = 0; k < taps; ++k) {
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
    if (!inside[p]) sums[p] = sum_at_edge(in, axes, at, positions, weights, taps, mode, cval);
    out[at] = finish(sums[p], affines);
  }
  finish.report(tally);
}
