// A rank of any window, a thread for each pixel and no memory of its own. Each pass over the
// window counts the values below the middle of a range, and shrinks the range to values that occur.

#include "order.cuh"
#include "window.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
NAME(ARRAYS, const Axes axes, const i64 size, TAP_TABLES, const int rank, const In cval) {
  const i64 at = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (at >= size) return;
  const Taps taps{positions, offsets, count, mode};
  const Window window(axes, taps, at);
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
  out[at] = value_of(low);
}
