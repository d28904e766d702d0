// The commonest value of a small window, with a thread for each pixel and the window in registers.
// Each pass over it counts one value and finds the next higher, until the rest are too few to win.
//
//   TAPS       at most 64
//   HOLES      whether `valid` marks the pixels that count

#include "order.cuh"
#include "window.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
NAME(ARRAYS, const Axes axes, const i64 size, TAP_TABLES, const In cval, const u8* __restrict__ valid) {
  const i64 at = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (at >= size) return;
  const Taps taps{positions, offsets, count, mode};
  const Window window(axes, taps, at);

  // A hole gets the highest key, and `left` keeps it out of that key's count.
  Key keys[TAPS], key = ~Key(0);
  int left = 0;
  const auto take = [&](int k, i64 from, bool is_constant) {
    const bool counts = !HOLES || is_constant || valid[from];
    const Key own = key_of(is_constant ? cval : in[from]);
    keys[k] = counts ? own : ~Key(0);
    key = min(key, keys[k]);
    left += counts;
  };
  if (window.inside) {
#pragma unroll
    for (int k = 0; k < TAPS; ++k) take(k, window.offset + offsets[k], false);
  } else {
#pragma unroll
    for (int k = 0; k < TAPS; ++k) {
      const i64 from = window.source(k);
      take(k, from, from < 0);
    }
  }

  Key commonest = key;
  if (is_float<In> && key == 0) left = 0;  // NaN
  for (int most = 0; left > most;) {
    Key gap = ~Key(0);  // to the next key, less one; lower keys wrap round and lose
    int equal = 0;
#pragma unroll
    for (int k = 0; k < TAPS; ++k) equal += keys[k] == key, gap = min(gap, keys[k] + ~key);
    equal = min(equal, left);
    if (equal > most) most = equal, commonest = key;
    left -= equal;
    key += gap + 1;
  }
  out[at] = value_of(commonest);
}
