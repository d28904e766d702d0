// A rank of any window, with a thread for each pixel and no scratch memory. Each pass over the
// window counts the values below the middle of a range, and shrinks the range to values that occur.
//
//   HOLES      whether the rank depends on how many of the window's pixels are valid. The others
//              hold the highest value.

#include "order.cuh"
#include "window.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
NAME(ARRAYS, const Axes axes, const i64 size, TAP_TABLES, const In cval,
#if HOLES
     const u8* __restrict__ valid,  // indexed like the input
     const u8* __restrict__ todo,  // indexed like the output; where 0, the result is `usual`
     const In* __restrict__ usual,
     const int2* __restrict__ ranks) {  // by the count of valid pixels: the two ranks to average
#else
     const int rank) {
#endif
  const i64 at = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (at >= size) return;
#if HOLES
  if (!todo[at]) {
    out[at] = to_float<Out>(usual[at]);
    return;
  }
#endif
  const Taps taps{positions, offsets, count, mode};
  const Window window(axes, taps, at);
#if HOLES
  int present = 0;
  window.each(valid, u8(1), [](u8 x) { return x; }, [&](int, u8 x) { present += x; });
  const int rank = ranks[present].y;
#endif
  const auto each = [&](auto visit) {
    window.each(in, key_of(cval), [](In x) { return key_of(x); }, visit);
  };

  Key low = ~Key(0), high = 0;
  each([&](int, Key key) { low = min(low, key), high = max(high, key); });
  if (rank == 0 || (is_float<In> && low == 0)) high = low;
  if (rank == count - 1) low = high;
  while (low < high) {
    const Key middle = low + (high - low) / 2;
    Key below = low, above = high;  // the nearest keys on either side of the middle
    int lower = 0;
    each([&](int, Key key) {
      if (key <= middle) ++lower, below = max(below, key);
      else above = min(above, key);
    });
    if (lower > rank) high = below;
    else low = above;
    if (lower == rank + 1) low = below;
    if (lower == rank) high = above;
  }
#if HOLES
  if (ranks[present].x < rank) {
    Key previous = 0;
    int lower = 0;
    each([&](int, Key key) {
      if (key < low) ++lower, previous = max(previous, key);
    });
    if (lower == rank) {  // otherwise the value before it is the same
      out[at] = midpoint(value_of(previous), value_of(low));
      return;
    }
  }
#endif
  out[at] = to_float<Out>(value_of(low));
}
