// Local thresholds, from the sums over a box of the values and of their squares.
//
// Column kernels sum along any axes before the last two, and along y if the box is tall. Along an
// axis where the box is very long, the segment kernel does that at a fixed cost. The plane kernel
// sums along the rest and gives the mask. No multiplication is fused with an addition, since the
// compiler could choose differently near the block's edge, and then tiles would matter.
//
//   TASK_COLUMN, TASK_SEGMENT, TASK_PLANE   which of them this is
//   FROM_SUMS                 whether the input holds `Moments` and not pixels
//   HOLES                     whether a NaN is a hole
//   SAUVOLA                   whether the threshold is Sauvola's and not Niblack's
//   RUN                       the most columns that a round adds, an even number
//   BLOCKS                    that should fit on a multiprocessor
#include "separable.cuh"

constexpr int MOMENTS = 2 + HOLES;

// The sum of the values, that of their squares, and with holes their count.
struct __align__(HOLES ? 8 : 16) Moments {
  f64 of[MOMENTS];

  INLINE void operator+=(const Moments& more) {
#pragma unroll
    for (int i = 0; i < MOMENTS; ++i) of[i] = __dadd_rn(of[i], more.of[i]);
  }
};

// A kernel's arguments are packed for an alignment of 8 bytes.
struct Outside {
  f64 of[MOMENTS];

  INLINE operator Moments() const {
    Moments moments;
    memcpy(moments.of, of, sizeof(of));
    return moments;
  }
};

INLINE Moments moments_at(const In* in, i64 at) {
  if constexpr (FROM_SUMS) return reinterpret_cast<const Moments*>(in)[at];
  const f64 x = to_float<f64>(in[at]);
  Moments moments = {x, __dmul_rn(x, x)};
  if (HOLES) moments.of[MOMENTS - 1] = 1;
  return HOLES && x != x ? Moments{} : moments;
}

// Adds `load(v + t)` for each tap t to sums[v]. The taps that all V windows share are added once.
template <class Load> INLINE void add_windows(Load load, int taps, Moments (&sums)[V]) {
  if (taps < V - 1) {
#pragma unroll 1
    for (int t = 0; t < taps; ++t) {
#pragma unroll
      for (int v = 0; v < V; ++v) sums[v] += load(v + t);
    }
    return;
  }
  Moments head = {}, tail = {};
#pragma unroll 8
  for (int t = V - 1; t < taps; ++t) head += load(t);
  sums[V - 1] += head;
#pragma unroll
  for (int v = V - 2; v >= 0; --v) head += load(v), sums[v] += head;
#pragma unroll
  for (int v = 1; v < V; ++v) tail += load(taps + v - 1), sums[v] += tail;
}

// The sums along the column that starts at in[start], for V results from `top` on.
INLINE void sum_column(const In* in, i64 start, i64 stride, const Line& line, i64 top,
                       const Outside& outside, Moments (&sums)[V]) {
  const i64 first = line.first + top;
  if (first >= 0 && first + line.taps + V - 1 <= line.length) {
    start += first * stride;
    add_windows([&](int t) { return moments_at(in, start + t * stride); }, line.taps, sums);
    return;
  }
  const auto load = [&](int t) -> Moments {
    const i64 index = input_index(line, first + t);
    if (index < 0) return outside;
    return moments_at(in, start + index * stride);
  };
  add_windows(load, line.taps, sums);
}

#ifdef TASK_COLUMN

extern "C" __global__ void __launch_bounds__(THREADS)
NAME(ARRAYS, const Line line, const i64 inner, const Outside outside) {
  const Column own(line, inner);
  if (own.across >= inner) return;
  Moments sums[V] = {};
  sum_column(in, own.image * line.length * inner + own.across, inner, line, own.top, outside, sums);
  Moments* to = reinterpret_cast<Moments*>(out) + (own.image * line.out + own.top) * inner + own.across;
#pragma unroll
  for (int v = 0; v < V; ++v)
    if (has_result(line, own.top + v)) to[v * inner] = sums[v];
}

#elif defined(TASK_SEGMENT)

// A thread takes one segment of a window's length, as cpu/local_thresholds.py explains.
extern "C" __global__ void __launch_bounds__(THREADS)
NAME(ARRAYS, const Line line, const i64 inner, const i64 images, const i64 segments, const Outside outside) {
  const i64 thread = i64(blockIdx.x) * THREADS + threadIdx.x;
  const i64 across = thread % inner, image = thread / inner / segments;
  if (image >= images) return;
  const i64 start = thread / inner % segments * line.taps - line.origin % line.taps;
  const i64 low = max(start, i64(0)), high = min(start + line.taps, line.out);
  Moments* results = reinterpret_cast<Moments*>(out) + image * line.out * inner + across;

  // Adds V inputs to a running total, and gives its value after each.
  const auto run = [&](i64 first, int step, Moments& total, Moments (&totals)[V]) {
    i64 indices[V];
#pragma unroll
    for (int v = 0; v < V; ++v) indices[v] = input_index(line, line.first + first + v * step);
#pragma unroll
    for (int v = 0; v < V; ++v)
      totals[v] = moments_at(in, (image * line.length + max(indices[v], i64(0))) * inner + across);
#pragma unroll
    for (int v = 0; v < V; ++v) total += indices[v] < 0 ? Moments(outside) : totals[v], totals[v] = total;
  };
  Moments head = {}, tail = {}, totals[V], heads[V];
  for (i64 i = start + line.taps - 1; i >= low; i -= V) {
    run(i, -1, head, totals);
#pragma unroll
    for (int v = 0; v < V; ++v)
      if (i - v >= low && i - v < high) results[(i - v) * inner] = totals[v];
  }
  for (i64 i = start + 1; i < high; i += V) {
#pragma unroll
    for (int v = 0; v < V; ++v) heads[v] = results[min(max(i + v, low), high - 1) * inner];
    run(i + line.taps - 1, 1, tail, totals);
#pragma unroll
    for (int v = 0; v < V; ++v)
      if (i + v >= low && i + v < high) heads[v] += totals[v], results[(i + v) * inner] = heads[v];
  }
}

#else

struct Numbers { f64 count, k, offset, rounding; };

// As `_is_above` in cpu/local_thresholds.py, operation for operation.
INLINE bool is_above(f64 x, const Moments& sums, const Numbers& numbers, f64 inverse_r) {
  const f64 n = HOLES ? sums.of[MOMENTS - 1] : numbers.count, total = sums.of[0];
  const f64 power = __dmul_rn(n, sums.of[1]), noise = __dmul_rn(power, numbers.rounding);
  const f64 variance = __dsub_rn(power, __dmul_rn(total, total));
  const f64 spread = variance <= noise ? 0 : sqrt(variance);
  f64 excess = __dsub_rn(__dmul_rn(n, x), total);
  if (__dmul_rn(excess, excess) <= __dmul_rn(noise, numbers.rounding)) excess = 0;
  excess = __dadd_rn(excess, __dmul_rn(n, numbers.offset));
  if (!SAUVOLA) return excess > __dmul_rn(-numbers.k, spread);
  const f64 flatness = __dsub_rn(n, __dmul_rn(spread, inverse_r));
  return __dmul_rn(n, excess) > __dmul_rn(__dmul_rn(-numbers.k, total), flatness);
}

// `centres` are the pixels under `result`. Each image has `depth` planes, or with 0 is one row.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
NAME(ARRAYS, const Line y, const Line x, const u32 strip, const u32 depth, const Outside outside_y, const Outside outside_x,
     const Numbers numbers, const f64* __restrict__ inverse_rs, const Other* __restrict__ centres,
     Out* __restrict__ result) {
  __shared__ Moments shared[V][THREADS + RUN - 1];
  const Tile tile(y, x, strip);
  const i64 plane = tile.plane * y.length * x.length;
  Moments windows[V] = {};
  for (int done = 0; done < x.taps; done += RUN) {
    const int count = min(int(x.taps) - done, RUN);
    for (int column = threadIdx.x; column < tile.width + count - 1; column += THREADS) {
      const i64 index = input_index(x, x.first + tile.left + done + column);
      Moments sums[V] = {};
      if (index >= 0) sum_column(in, plane + index, x.length, y, tile.top, outside_y, sums);
#pragma unroll
      for (int v = 0; v < V; ++v) shared[v][column] = index < 0 ? Moments(outside_x) : sums[v];
    }
    __syncthreads();
    const Moments* row = &shared[tile.row][tile.column];
    if (tile.column < tile.width) add_windows([&](int t) { return row[t]; }, count, windows);
    __syncthreads();
  }

  // Each thread takes a column again, so that a warp writes adjacent pixels.
#pragma unroll
  for (int v = 0; v < V; ++v) shared[tile.row][tile.column + v] = windows[v];
  __syncwarp();
  if (!tile.has_column()) return;
  const u32 image = depth ? u32(tile.plane) / depth : 0;
  const i64 start = tile.plane * y.out * x.out + tile.left + threadIdx.x;
  Other pixels[V];
#pragma unroll
  for (int v = 0; v < V; ++v) pixels[v] = centres[start + min(max(tile.top + v, i64(0)), y.out - 1) * x.out];
#pragma unroll
  for (int v = 0; v < V; ++v) {
    if (!has_result(y, tile.top + v)) continue;
    const f64 pixel = to_float<f64>(pixels[v]);
    const f64 inverse_r = SAUVOLA ? inverse_rs[depth ? image : tile.top + v] : 0;
    const Out mask = is_above(pixel, shared[v][threadIdx.x], numbers, inverse_r);
    result[start + (tile.top + v) * x.out] = HOLES && pixel != pixel ? Out(pixel) : mask;
  }
}

#endif
