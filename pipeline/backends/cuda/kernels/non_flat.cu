// The minimum or maximum of pixel + height over a window, as for a rolling ball.
//
// Taps come in groups that lie along the same axis as a thread's pixels, which so share what they
// read. A group has a twin with the same heights, such as its mirror image, or else is its own twin.
// Rounding keeps order, so the heights are added only to the better of the two.
//
//   HIGHER     whether it is the maximum
//   GROUP      taps in a group. Those of shorter runs are taken singly.

#include "patch.cuh"

// Takes in the groups of TAPS taps that come next in `program` and `heights`, and moves both on.
template <int TAPS>
INLINE void include(Lane (&best)[PIXELS], const Lane* window, const i32*& program, const Lane*& heights) {
#pragma unroll 1
  for (int count = *program++; count; --count, program += 2, heights += TAPS) {
    const Lane *const a = window + program[0], *const b = window + program[1];
    Lane own[TAPS];
#pragma unroll
    for (int k = 0; k < TAPS; ++k) own[k] = __ldg(heights + k);
#pragma unroll
    for (int i = 0; i < PIXELS + TAPS - 1; ++i) {
      const Lane value = pick<HIGHER>(a[i * STEP], b[i * STEP]);
#pragma unroll
      for (int k = 0; k < TAPS; ++k)
        if (i >= k && i - k < PIXELS) best[i - k] = pick<HIGHER>(best[i - k], multiply_add(value, Lane(1), own[k]));
    }
  }
}

// For each chunk, `program` has its origin, and then the number and the offsets of its pairs: first
// those of groups, and then those of single taps.
extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS)
NAME(ARRAYS, const Frame frame, const In cval, int chunks, const i32* program, const Lane* heights) {
  extern __shared__ __align__(16) u8 memory[];
  Patch& patch = *reinterpret_cast<Patch*>(memory);
  Results results;
  results.start_from(never_picked<HIGHER>());
  const Lane* const window = patch.lanes + Place().offset;

  for (; chunks; --chunks) {
    patch.load(in, frame, program, cval);
    program += DIMS;
    include<GROUP>(results.best, window, program, heights);
    include<1>(results.best, window, program, heights);
  }
  results.write(out, frame);
}
