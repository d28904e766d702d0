// The work around cuFFT in a correlation by FFT. One of these names the task:
//
//   GATHER     copies a piece into complex planes, with its edges extended and converted to Real
//   MIX        correlates transformed planes with the kernel's, along the axis of the planes
//   STORE, DIVIDE, MULTIPLY    finish the sums into the image, as `Finish` describes
//
// The real parts of a plane are the upper half of a piece's rows, and the imaginary parts the lower.
//
//   RUN        the most columns of a row that a warp copies
//   PLANES     the planes that a thread mixes
//   TAP_GROUP  the kernel's planes that it takes at a time

#include "magnitude.cuh"

struct alignas(2 * sizeof(Real)) Complex { Real re, im; };

INLINE i64 warp_number() { return i64(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32; }

#ifdef MIX

// A warp takes 32 frequencies through PLANES planes. The warps of a block share what they read.
extern "C" __global__ void __launch_bounds__(THREADS, sizeof(Real) == 4 ? 2 : 1)
NAME(const Complex* __restrict__ in, Complex* __restrict__ out, const Complex* __restrict__ kernel,
     const int* __restrict__ slots, const i64 size, const int count, const int groups, const int taps) {
  const i64 warp = warp_number(), at = warp / groups * 32 + threadIdx.x % 32;
  const int first = warp % groups * PLANES;
  if (at >= size) return;
  in += at, out += at, kernel += at, slots += first;

  Complex sums[PLANES] = {}, window[PLANES + TAP_GROUP - 1];
#pragma unroll
  for (int i = 0; i < PLANES - 1; i++) window[i] = in[slots[i] * size];
  for (int tap = 0; tap < taps; tap += TAP_GROUP) {
    Complex weights[TAP_GROUP];
#pragma unroll
    for (int t = 0; t < TAP_GROUP; t++) {
      window[PLANES - 1 + t] = in[slots[tap + PLANES - 1 + t] * size];
      weights[t] = kernel[(tap + t) * size];
    }
#pragma unroll
    for (int t = 0; t < TAP_GROUP; t++) {
#pragma unroll
      for (int i = 0; i < PLANES; i++) {
        const Complex w = weights[t], x = window[i + t];
        sums[i].re = fma(-w.im, x.im, fma(w.re, x.re, sums[i].re));
        sums[i].im = fma(w.im, x.re, fma(w.re, x.im, sums[i].im));
      }
    }
#pragma unroll
    for (int i = 0; i < PLANES - 1; i++) window[i] = window[i + TAP_GROUP];
  }
#pragma unroll
  for (int i = 0; i < PLANES; i++) {
    if (first + i < count) out[(first + i) * size] = sums[i];
  }
}

#else

// `shape` is what the kernel writes, and `strides` are the image's. `half` rows lie between the
// real and the imaginary part of a value.
struct Piece { i64 shape[3], strides[3], rows, columns, half; };

constexpr int BATCH = 4;  // A thread starts so many loads before it waits for one.

// The part of a row that falls to this warp.
struct Run {
  int plane, row, start, stop;

  INLINE Run(const Piece& piece, u32 rows) {
    const u32 runs = (u32(piece.shape[2]) + RUN - 1) / RUN, warp = warp_number();
    plane = warp / runs / rows, row = warp / runs % rows;
    start = warp % runs * RUN, stop = min(start + RUN, int(piece.shape[2]));
    start += threadIdx.x % 32;
  }
};

#ifdef GATHER

constexpr int CONSTANT_INDEX = -1;  // in a table; a lower one stands for zero

extern "C" __global__ void __launch_bounds__(THREADS)
NAME(const In* __restrict__ in, Complex* __restrict__ out, Bits* peak, const int* __restrict__ planes,
     const int* __restrict__ rows, const int* __restrict__ columns, const Piece piece, const Real cval) {
  const Run run(piece, piece.rows);
  if (run.plane >= piece.shape[0]) return;
  const int z = planes[run.plane], y[2] = {rows[run.row], rows[run.row + piece.half]};
  in += z * piece.strides[0];
  out += (run.plane * piece.rows + run.row) * piece.columns;

  Bits most = 0;
  for (int start = run.start; start < run.stop; start += 32 * BATCH) {
    int lowest[BATCH][2];
    In pixels[BATCH][2] = {};
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const int x = start + 32 * i < run.stop ? columns[start + 32 * i] : CONSTANT_INDEX - 1;
#pragma unroll
      for (int part = 0; part < 2; part++) {
        lowest[i][part] = min(min(z, y[part]), x);
        if (lowest[i][part] >= 0) pixels[i][part] = in[y[part] * piece.strides[1] + x * piece.strides[2]];
      }
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      Real value[2];
#pragma unroll
      for (int part = 0; part < 2; part++) {
        value[part] = lowest[i][part] == CONSTANT_INDEX ? cval : to_float<Real>(pixels[i][part]);
        most = max(most, magnitude(value[part]));
      }
      if (start + 32 * i < run.stop) out[start + 32 * i] = {value[0], value[1]};
    }
  }
  if (peak) note_largest(most, peak);
}

#else

extern "C" __global__ void __launch_bounds__(THREADS)
NAME(const Complex* __restrict__ sums, Real* out, const Real* dividend, Bits* change, const Piece piece,
     const Real least, const Real share) {
  const Run run(piece, min(piece.shape[1], piece.half));
  if (run.plane >= piece.shape[0]) return;
  const int parts = 1 + (run.row + piece.half < piece.shape[1]);
  const i64 row = run.plane * piece.strides[0] + run.row * piece.strides[1];
  const i64 apart = piece.half * piece.strides[1];
  sums += (run.plane * piece.rows + run.row) * piece.columns;

  Bits most = 0;
  for (int start = run.start; start < run.stop; start += 32 * BATCH) {
    Complex pairs[BATCH];
    [[maybe_unused]] Real others[BATCH][2];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      if (const int x = start + 32 * i; x < run.stop) {
        pairs[i] = sums[x];
#ifndef STORE
#pragma unroll
        for (int part = 0; part < 2; part++) {
          // To multiply, the host gives the output as the dividend.
          if (part < parts) others[i][part] = dividend[row + part * apart + x * piece.strides[2]];
        }
#endif
      }
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
#pragma unroll
      for (int part = 0; part < 2; part++) {
        if (const int x = start + 32 * i; x < run.stop && part < parts) {
          Real value = part ? pairs[i].im : pairs[i].re;
#if defined(DIVIDE)
          const Real above = others[i][part];
          value = above == above ? above / max(max(value, least), share * above) : 1;
#elif defined(MULTIPLY)
          value = others[i][part] * max(value, least);
          most = max(most, change_between(others[i][part], value));
#endif
          out[row + part * apart + x * piece.strides[2]] = value;
        }
      }
    }
  }
  if (change) note_largest(most, change);
}

#endif
#endif
