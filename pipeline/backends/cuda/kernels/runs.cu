// The minimum or maximum of any footprint, at a cost that follows the number of its runs.
//
// Each entry of the patch grows, in place, into the extremum of the run that starts there. At each
// length, the pixels look up the entries that cover some of their runs. backends/runs.py plans that.
//
//   HIGHER     whether it is the maximum

#include "patch.cuh"

// Each entry takes in the one `distance` after it. A batch overwrites nothing that a later one reads.
INLINE void grow(Lane* lanes, int distance) {
  constexpr int BATCH = PIXELS;
  const int count = HELD - distance;
#pragma unroll 1
  for (int first = 0; first < count; first += BATCH * THREADS) {
    Lane* const own = lanes + first + threadIdx.x;
    const int left = count - first - threadIdx.x;
    Lane longer[BATCH] = {};
#pragma unroll
    for (int b = 0; b < BATCH; ++b)
      if (b * THREADS < left) longer[b] = pick<HIGHER>(own[b * THREADS], own[b * THREADS + distance]);
    __syncthreads();
#pragma unroll
    for (int b = 0; b < BATCH; ++b)
      if (b * THREADS < left) own[b * THREADS] = longer[b];
  }
  __syncthreads();
}

// For each chunk, `program` has its origin and its number of levels. For each of those it then has
// the distance by which to grow, the number of look-ups, and their offsets.
extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
NAME(ARRAYS, const Frame frame, const In cval, int chunks, const i32* __restrict__ program) {
  extern __shared__ __align__(16) u8 memory[];
  Patch& patch = *reinterpret_cast<Patch*>(memory);
  Results results;
  results.start_from(never_picked<HIGHER>());
  const Lane* const window = patch.lanes + Place().offset;

  for (; chunks; --chunks) {
    patch.load(in, frame, program, cval);
    program += DIMS;
    for (int levels = *program++; levels; --levels) {
      const int distance = *program++;
      int count = *program++;
      if (distance) grow(patch.lanes, distance);
      if (count % 2) {
        const Lane* const a = window + *program++;
#pragma unroll
        for (int p = 0; p < PIXELS; ++p) results.best[p] = pick<HIGHER>(results.best[p], a[p * STEP]);
      }
#pragma unroll 1
      for (; count > 1; count -= 2, program += 2) {
        const Lane *const a = window + program[0], *const b = window + program[1];
#pragma unroll
        for (int p = 0; p < PIXELS; ++p)
          results.best[p] = pick<HIGHER>(pick<HIGHER>(results.best[p], a[p * STEP]), b[p * STEP]);
      }
    }
  }
  results.write(out, frame);
}
