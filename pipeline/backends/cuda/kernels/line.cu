// Correlation along one axis with more taps than fit in registers. Their number is not compiled in.
//
// A thread makes RUN neighbours along the axis. For every RUN taps it loads RUN new values, and so
// gets RUN multiply-adds out of each load. Partial sums of FLUSH taps are added into a total, which
// keeps float32 accurate.
//
//   ALONG_ROW  1: the axis is a row's. A block stages a piece of one channel in shared memory.
//              0: threads lie across the axis, and read their own columns through the cache.
//   MODE       the edge mode

constexpr int RUN = 16;
constexpr int FLUSH = 64;
constexpr int WARPS = THREADS / 32;

// The array is (planes, length, inner). `first` is where output 0 has its first tap.
struct Frame { i64 length, first, out, inner, pieces, taps; };

template <bool WHOLE, class Load>
INLINE void add_run(Sum (&partial)[RUN], Sum (&window)[2 * RUN], const Sum* __restrict__ weights,
                    int tap, int taps, Load load) {
  load(tap + RUN, window + RUN);
  constexpr int PACK = 16 / sizeof(Sum);
#pragma unroll
  for (int k = 0; k < RUN; k += PACK) {
    Pack<Sum, PACK> pack;
    Sum some[PACK];
    pack.load(weights + tap + k);
    pack.copy_to(some);
#pragma unroll
    for (int j = 0; j < PACK; ++j) {
      if (!WHOLE && tap + k + j >= taps) break;
#pragma unroll
      for (int i = 0; i < RUN; ++i) partial[i] = multiply_add(some[j], window[i + k + j], partial[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < RUN; ++i) window[i] = window[RUN + i];
}

// load(i, to) fetches the RUN values from the thread's i-th on. `weights` is padded to whole runs.
template <class Load>
INLINE void sum_line(Sum (&total)[RUN], const Sum* __restrict__ weights, int taps, Load load) {
  Sum window[2 * RUN];
  load(0, window);
  for (int tap = 0; tap < taps; tap += FLUSH) {
    Sum partial[RUN] = {};
    if (tap + FLUSH <= taps) {
#pragma unroll
      for (int k = 0; k < FLUSH; k += RUN) add_run<true>(partial, window, weights, tap + k, taps, load);
    } else {
#pragma unroll 1
      for (int k = tap; k < taps; k += RUN) add_run<false>(partial, window, weights, k, taps, load);
    }
#pragma unroll
    for (int i = 0; i < RUN; ++i) total[i] = multiply_add(partial[i], Sum(1), total[i]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
NAME(ARRAYS, const Frame frame, const Sum* __restrict__ weights, const Sum cval) {
  const u32 pieces = frame.pieces;
  const int taps = frame.taps;
  Finisher finish;
  Sum total[RUN] = {};
  const auto fetch = [&](const In* line, i64 index) {
    index = source_index(index, frame.length, MODE);
    return MODE == CONSTANT && index < 0 ? cval : to_float<Sum>(line[index * frame.inner]);
  };
  const auto write = [&](i64 at, Sum sum) { out[at] = finish(sum, constants, other_at(other, at)); };

  if constexpr (ALONG_ROW) {
    // A padding value after each run avoids bank conflicts between the threads.
    extern __shared__ __align__(16) u8 memory[];
    Sum* staged = reinterpret_cast<Sum*>(memory);
    const u32 channels = frame.inner;
    const i64 channel = blockIdx.x % channels, plane = blockIdx.x / channels / pieces;
    const i64 left = i64(blockIdx.x / channels % pieces) * THREADS * RUN;
    const int width = min(i64(THREADS * RUN), frame.out - left), count = width + taps - 1;
    const In* line = in + plane * frame.length * frame.inner + channel;
    const i64 first = frame.first + left;
    if (first >= 0 && first + count <= frame.length) {
      line += first * frame.inner;
#pragma unroll 8
      for (int i = threadIdx.x; i < count; i += THREADS)
        staged[i + i / RUN] = to_float<Sum>(line[i * channels]);
    } else {
      for (int i = threadIdx.x; i < count; i += THREADS) staged[i + i / RUN] = fetch(line, first + i);
    }
    __syncthreads();
    Sum* mine = staged + threadIdx.x * (RUN + 1);
    if (threadIdx.x * RUN < width) {
      sum_line(total, weights, taps, [&](int from, Sum* to) {
#pragma unroll
        for (int i = 0; i < RUN; ++i) to[i] = mine[u32(from) / RUN * (RUN + 1) + i];
      });
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < RUN; ++i) mine[i] = total[i];
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < width; i += THREADS)
      write((plane * frame.out + left + i) * frame.inner + channel, staged[i + i / RUN]);
  } else {
    // Blocks follow each other down the axis, so that what they share is still in the L2 cache.
    const u32 strips = (frame.inner + 31) / 32;
    const i64 top = (i64(blockIdx.x % pieces) * WARPS + threadIdx.x / 32) * RUN;
    const i64 column = i64(blockIdx.x / pieces % strips) * 32 + threadIdx.x % 32;
    const i64 plane = blockIdx.x / pieces / strips;
    if (top >= frame.out || column >= frame.inner) return;
    const In* line = in + plane * frame.length * frame.inner + column;
    sum_line(total, weights, taps, [&](int from, Sum* to) {
      const i64 first = frame.first + top + from;
      if (first >= 0 && first + RUN <= frame.length) {
        const In* at = line + first * frame.inner;
#pragma unroll
        for (int i = 0; i < RUN; ++i) to[i] = to_float<Sum>(at[i * frame.inner]);
      } else {
#pragma unroll
        for (int i = 0; i < RUN; ++i) to[i] = fetch(line, first + i);
      }
    });
#pragma unroll
    for (int i = 0; i < RUN; ++i)
      if (top + i < frame.out) write((plane * frame.out + top + i) * frame.inner + column, total[i]);
  }
  finish.report(tally);
}
