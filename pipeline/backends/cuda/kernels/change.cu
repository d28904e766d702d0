// The end of one sweep: pixels outside the box `free` get their old values back, and the largest
// change within the box `counted` is noted. A warp takes up to RUN pixels of one row.
//
//   AXES    the number of axes of the two arrays
//   NANS    which NaNs are holes, and so have no change: 0 none, 1 old ones, 2 new ones too

#include "magnitude.cuh"

struct Boxes { i64 shape[AXES], free[AXES][2], counted[AXES][2]; };

extern "C" __global__ void __launch_bounds__(THREADS)
NAME(const Real* __restrict__ old, Real* __restrict__ now, Bits* change, const Boxes boxes) {
  constexpr int LAST = AXES - 1;
  const i64 length = boxes.shape[LAST], runs = (length + RUN - 1) / RUN;
  const i64 warp = i64(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32;
  const i64 row = warp / runs, start = warp % runs * RUN;
  bool is_free = true, counts = true;
  i64 rest = row;
#pragma unroll
  for (int axis = LAST - 1; axis >= 0; axis--) {
    const i64 at = rest % boxes.shape[axis];
    rest /= boxes.shape[axis];
    is_free &= at >= boxes.free[axis][0] && at < boxes.free[axis][1];
    counts &= at >= boxes.counted[axis][0] && at < boxes.counted[axis][1];
  }
  if (rest) return;
  Bits most = 0;
#pragma unroll 4
  for (i64 x = start + threadIdx.x % 32; x < min(start + RUN, length); x += 32) {
    const Real was = old[row * length + x];
    Real is = now[row * length + x];
    if (!is_free || x < boxes.free[LAST][0] || x >= boxes.free[LAST][1]) {
      now[row * length + x] = is = was;
    }
    const bool is_counted = counts && x >= boxes.counted[LAST][0] && x < boxes.counted[LAST][1];
    const bool is_hole = (NANS == 1 && was != was) || (NANS == 2 && is != is);
    if (is_counted && !is_hole) most = max(most, change_between(was, is));
  }
  note_largest(most, change);
}
