// Ridge filters at one scale. The Hessian exists only in registers.
//
// For a volume, a column kernel first gives a slab's derivatives of orders 0, 1 and 2 along z. The
// plane kernel takes those, or a 2-D image, and keeps the larger of its response and the result so far.
//
//   TASK_DEPTH, TASK_PLANE   which of the two this is
//   NDIM                     2 or 3
//   RESPONSE                 SATO, FRANGI or NORM
//   RUN                      the most columns that a round adds, a multiple of 32
//   BLOCKS                   that should fit on a multiprocessor
#include "separable.cuh"
#include "eigenvalues.cuh"

enum Response { SATO, FRANGI, NORM };

constexpr int PACK = 16 / sizeof(Sum);

// The weights have a row for each order. The first tap is the last of a group of V, so that the
// others can be loaded in aligned groups.
INLINE int weights_pitch(const Line& line) { return V + round_up(line.taps - 1, V); }

// Adds the taps that follow the first to the sums of N orders, and the first one too if `starts`.
// `load(t, values)` gives the V inputs from tap t on, and t rises by V each time. `count` is even.
template <int N, class Load>
INLINE void correlate(Load load, const Sum* weights, int pitch, int count, bool starts, Sum (*sums)[V]) {
  Sum behind[V], ahead[V];
  load(0, behind);
  if (starts) {
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const Sum weight = weights[n * pitch + V - 1];
#pragma unroll
      for (int v = 0; v < V; ++v) sums[n][v] = multiply_add(weight, behind[v], Sum(0));
    }
  }
  const auto add = [&](int t, int taps) {
    load(t, ahead);
#pragma unroll
    for (int n = 0; n < N; ++n) {
      Sum own[V];
      load_packs<PACK>(weights + n * pitch + t, own);
#pragma unroll
      for (int k = 0; k < V; ++k) {
        if (k % 2 == 0 && k >= taps) break;
#pragma unroll
        for (int v = 0; v < V; ++v) {
          const int at = k + v + 1;
          sums[n][v] = multiply_add(own[k], at < V ? behind[at % V] : ahead[at % V], sums[n][v]);
        }
      }
    }
#pragma unroll
    for (int v = 0; v < V; ++v) behind[v] = ahead[v];
  };
  int t = V;
#pragma unroll 2
  for (; t <= count; t += V) add(t, V);
  if (count % V) add(t, count % V);
}

// The derivatives of the first N orders along a column, for V results from `top` on.
template <int N>
INLINE void differentiate(const In* column, i64 stride, const Line& line, i64 top, const Sum* weights,
                          Sum cval, Sum (*sums)[V]) {
  const i64 first = line.first + top;
  const int pitch = weights_pitch(line), taps = line.taps;
  if (first >= 0 && first + pitch <= line.length) {
    const In* from = column + first * stride;
    const auto load = [&](int, Sum (&values)[V]) {
#pragma unroll
      for (int v = 0; v < V; ++v, from += stride) values[v] = to_float<Sum>(*from);
    };
    correlate<N>(load, weights, pitch, taps - 1, true, sums);
    return;
  }
  // Near an edge, the window moves on by one input at a time. The sums get the same bits.
  Sum window[V] = {};
#pragma unroll
  for (int i = 0; i < N * V; ++i) sums[i / V][i % V] = 0;
#pragma unroll 1
  for (int t = 0; t < taps + V - 1; ++t) {
    const i64 index = input_index(line, first + t);
#pragma unroll
    for (int v = 0; v < V - 1; ++v) window[v] = window[v + 1];
    window[V - 1] = index < 0 ? cval : to_float<Sum>(column[index * stride]);
    if (t < V - 1) continue;
#pragma unroll
    for (int i = 0; i < N * V; ++i)
      sums[i / V][i % V] = multiply_add(weights[i / V * pitch + t], window[i % V], sums[i / V][i % V]);
  }
}

#ifdef TASK_DEPTH

// `out` is (3, images, z.out, inner), and `size` is a third of that.
extern "C" __global__ void __launch_bounds__(THREADS)
NAME(ARRAYS, const Line z, const i64 inner, const i64 size, const Sum cval, const Sum* __restrict__ weights) {
  const Column own(z, inner);
  if (own.across >= inner) return;
  Sum sums[3][V];
  differentiate<3>(in + own.image * z.length * inner + own.across, inner, z, own.top, weights, cval, sums);
  Out* to = out + (own.image * z.out + own.top) * inner + own.across;
#pragma unroll
  for (int v = 0; v < V; ++v) {
    if (!has_result(z, own.top + v)) continue;
#pragma unroll
    for (int order = 0; order < 3; ++order) to[order * size + v * inner] = sums[order][v];
  }
}

#else

constexpr int ENTRIES = 3 * (NDIM - 1);
constexpr int PITCH = THREADS + RUN + PACK;

struct Numbers { Real factors[ENTRIES], plate_rate, blob_rate; };

INLINE Real response(Real (&h)[ENTRIES], const Numbers& numbers, Real gamma) {
  Real size = 0;
#pragma unroll
  for (int i = 0; i < ENTRIES; ++i) size += abs(h[i] *= numbers.factors[i]);
  if (!isfinite(size) || size == 0) return size - size;
  const Real inverse = 1 / size;
#pragma unroll
  for (int i = 0; i < ENTRIES; ++i) h[i] *= inverse;
  Real squares = h[0] * h[0] + h[2] * h[2] + 2 * h[1] * h[1];
  if constexpr (NDIM == 3) squares = squared_norm(h[0], h[1], h[2], h[3 % ENTRIES], h[4 % ENTRIES], h[5 % ENTRIES]);
  if (RESPONSE == NORM) return size * root(squares);

  Real values[NDIM];
  eigenvalues(h, values);
  const Real high = values[0], middle = values[NDIM - 2], low = values[NDIM - 1];
  if (RESPONSE == SATO) return middle <= 0 ? 0 : size * (NDIM == 2 ? high : root(high * middle));

  if (middle + low <= 0) return 0;
  const Real contrast = size / gamma, ratio = quotient(middle, high);
  const Real line = NDIM == 2 ? 1 : -expm1(numbers.plate_rate * ratio * ratio);
  const Real not_blob = exp(numbers.blob_rate * quotient(low, high) * quotient(low, middle));
  return line * not_blob * -expm1(contrast * contrast * squares * Real(-0.5));
}

// For a volume, `in` has the three orders along z, `size` apart. Each image has `depth` planes.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
NAME(ARRAYS, const Line y, const Line x, const u32 strip, const i64 size, const u32 depth, const Sum cval,
     const Numbers numbers, const int is_first, const Sum* __restrict__ weights_y,
     const Sum* __restrict__ weights_x, const Real* __restrict__ gammas, Out* __restrict__ result) {
  __shared__ __align__(16) Sum shared[3][V][PITCH];
  const Tile tile(y, x, strip);
  const In* plane = in + tile.plane * y.length * x.length;
  const int pitch = weights_pitch(x), later_taps = x.taps - 1;
  Sum hessian[ENTRIES][V];

  // The first group is xx, yx and yy, and the second is zx, zy and zz.
#pragma unroll
  for (int group = 0; group < NDIM - 1; ++group) {
    int done = 0;
    do {
      const int count = min(later_taps - done, RUN);
      for (int column = threadIdx.x; column < tile.width + count; column += THREADS) {
        const i64 index = input_index(x, x.first + tile.left + done + column);
        const In* from = plane + max(index, i64(0));
        Sum sums[3][V];
        if (group == 0) {
          differentiate<3>(from, x.length, y, tile.top, weights_y, cval, sums);
        } else {
          differentiate<2>(from + size, x.length, y, tile.top, weights_y, cval, sums);
          differentiate<1>(from + 2 * size, x.length, y, tile.top, weights_y, cval, sums + 2);
        }
#pragma unroll
        for (int i = 0; i < 3 * V; ++i) shared[i / V][i % V][column] = index < 0 ? cval : sums[i / V][i % V];
      }
      __syncthreads();
#pragma unroll
      for (int i = 0; i < 3 && tile.column < tile.width; ++i) {
        const int order = max(2 - group - i, 0);
        const auto load = [&](int t, Sum (&values)[V]) {
          load_packs<PACK>(&shared[i][tile.row][tile.column + t], values);
        };
        correlate<1>(load, weights_x + order * pitch + done, pitch, count, !done, hessian + 3 * group + i);
      }
      __syncthreads();
    } while ((done += RUN) < later_taps);
  }

  // Each thread takes a column again, so that a warp writes adjacent pixels.
  if (tile.column < tile.width) {
    const Real gamma = RESPONSE == FRANGI ? gammas[u32(tile.plane) / depth] : 0;
    Sum responses[V];
#pragma unroll
    for (int v = 0; v < V; ++v) {
      Real h[ENTRIES];
#pragma unroll
      for (int i = 0; i < ENTRIES; ++i) h[i] = to_float<Real>(hessian[i][v]);
      responses[v] = response(h, numbers, gamma);
    }
#pragma unroll
    for (int v = 0; v < V; v += PACK) Pack<Sum, PACK>::store(&shared[0][tile.row][tile.column + v], responses + v);
  }
  __syncwarp();
  if (!tile.has_column()) return;
  Out* to = result + (tile.plane * y.out + tile.top) * x.out + tile.left + threadIdx.x;
  Out before[V];
#pragma unroll
  for (int v = 0; v < V; ++v) before[v] = is_first || !has_result(y, tile.top + v) ? 0 : to[v * x.out];
#pragma unroll
  for (int v = 0; v < V; ++v) {
    const Out own = shared[0][v][threadIdx.x];
    if (has_result(y, tile.top + v)) to[v * x.out] = own > before[v] || own != own ? own : before[v];
  }
}

#endif
