// Samples a strided view at affine coordinates. sample_grid.py explains the arguments.
//
// A thread takes pixels that lie evenly spaced along one axis of the result. Its neighbours take
// the adjacent ones. Every rounding is explicit, so the choice of that axis changes no bit.
//
//   Index        the integer that holds any index or offset
//   AXES, ALONG  the number of axes, and the one along which a thread moves
//   PLACES       for each of the three resampled axes, its place among all axes, or -1 if unused
//   TAPS         for each, 1, 2 or 4
//   VARIES       for each, whether its coordinate changes along ALONG
//   BATCH        the pixels whose loads a thread issues together
//   MIRRORS, SKIPS_HOLES, IS_COPY

struct Layout {
  i64 threads, length;                        // length: of the result along ALONG
  i64 count[AXES], stride[AXES], step[AXES];  // the grid of threads; strides of `in` and `out`
  i64 last[3], held[3], pitch[3];
};

struct Affine { f64 row[3][4], first[3], last[3]; };

__host__ __device__ constexpr int nth(int n, int a, int b, int c) { return n == 0 ? a : n == 1 ? b : c; }

constexpr int DEPTH = nth(0, TAPS), HEIGHT = nth(1, TAPS), WIDTH = nth(2, TAPS);
constexpr int VOLUME = DEPTH * HEIGHT * WIDTH;

// A double from 2^52 up has a whole number in its low bits. Adding is faster than converting.
constexpr f64 SHIFT = 4503599627370496.0;
constexpr i64 SHIFT_BITS = 0x4330000000000000;

// The taps of one pixel along one axis.
struct Taps {
  Index offset[4];
  Real weight[4];
  bool is_inside;
  int nearest;  // of two taps
};

INLINE Real times(Real a, Real b) { return multiply_add(a, b, Real(-0.0)); }

// Keeps the compiler from widening an offset early, and then working on both halves of it.
template <class T> INLINE T narrow(T offset) {
  if constexpr (sizeof(T) == 4) asm("" : "+r"(offset));
  return offset;
}

// Like SciPy, this leaves a coordinate less than a pixel past the end, and mirrors its taps.
__device__ __noinline__ f64 mirrored(f64 at, f64 last) {
  const f64 rest = fmod(fabs(at), 2 * last);
  return rest >= last + (at > 0) ? 2 * last - rest : rest;
}

INLINE Taps taps_at(int a, const f64 (&position)[3], const Layout& layout, const Affine& affine) {
  const int count = nth(a, TAPS);
  Taps taps = {};
  taps.is_inside = true;
  if (nth(a, PLACES) < 0) return taps;

  f64 at = affine.row[a][3];
#pragma unroll
  for (int b = 0; b < 3; ++b)
    if (nth(b, PLACES) >= 0) at = __dadd_rn(at, __dmul_rn(position[b], affine.row[a][b]));
  const bool is_inside = (at >= 0) & (at <= affine.last[a]);
  if (!MIRRORS) taps.is_inside = is_inside;
  else if (!is_inside) at = mirrored(at, affine.last[a]);

  const f64 half_up = __dadd_rn(at, 0.5), shifted = __dadd_rd(count == 1 ? half_up : at, SHIFT);
  const f64 below = __dsub_rn(shifted, SHIFT);
  const Index first = Index(__double_as_longlong(shifted) - SHIFT_BITS);
#pragma unroll
  for (int tap = 0; tap < count; ++tap) {
    Index index = first - count / 4 + tap;
    const Index back = 2 * Index(layout.last[a]) - index;
    if (count == 4) index = min(max(index, -index), max(back, -back));
    else if (MIRRORS || tap) index = min(index, back);
    taps.offset[tap] = (index - Index(layout.held[a])) * Index(layout.pitch[a]);
  }

  const Real after = to_float<Real>(__dsub_rn(at, below));
  const Real before = multiply_add(after, Real(-1), Real(1));
  taps.nearest = count == 2 && __dsub_rn(half_up, below) >= 1;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const Real share = side ? after : before, square = times(share, share);
    if (count == 2) taps.weight[side] = share;
    if (count == 4) {
      const Real slope = multiply_add(share, Real(0.5), Real(-1));
      taps.weight[3 * side] = times(times(square, share), Real(1.0 / 6));
      taps.weight[2 - side] = multiply_add(square, slope, Real(2.0 / 3));
    }
  }
  return taps;
}

INLINE Real add_tap(Real sum, const Taps& taps, int tap, int count, Real value) {
  return count == 1 ? value : multiply_add(taps.weight[tap], value, sum);
}

// The weighted sum of `of(value)` over a pixel's taps.
template <class F> INLINE Real blend(const In (&values)[VOLUME], const Taps (&taps)[3], F of) {
  Real volume = 0;
#pragma unroll
  for (int i = 0; i < DEPTH; ++i) {
    Real plane = 0;
#pragma unroll
    for (int j = 0; j < HEIGHT; ++j) {
      Real line = 0;
#pragma unroll
      for (int k = 0; k < WIDTH; ++k)
        line = add_tap(line, taps[2], k, WIDTH, of(to_float<Real>(values[(i * HEIGHT + j) * WIDTH + k])));
      plane = add_tap(plane, taps[1], j, HEIGHT, line);
    }
    volume = add_tap(volume, taps[0], i, DEPTH, plane);
  }
  return volume;
}

template <class T = Out> INLINE T pixel_of(const In (&values)[VOLUME], const Taps (&taps)[3]) {
  if constexpr (IS_COPY && same<T, In>) {
    return values[0];
  } else {
    Real sum = blend(values, taps, [](Real x) { return x; });
    if (SKIPS_HOLES && sum != sum) {
      const int nearest = (taps[0].nearest * HEIGHT + taps[1].nearest) * WIDTH + taps[2].nearest;
      bool is_hole = false;
#pragma unroll
      for (int tap = 0; tap < VOLUME; ++tap) is_hole |= tap == nearest && isnan(to_float<Real>(values[tap]));
      if (!is_hole)
        sum = blend(values, taps, [](Real x) { return x == x ? x : Real(0); }) /
              blend(values, taps, [](Real x) { return Real(x == x); });
    }
    if constexpr (is_float<T>) return to_float<T>(sum);
    else return to_integer<T>(sum);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 4)
NAME(ARRAYS, const Layout layout, const Affine affine, const Out outside) {
  Index rest = Index(blockIdx.x) * THREADS + Index(threadIdx.x), x = 0, corner = 0;
  if (rest >= Index(layout.threads)) return;

  f64 position[3] = {};
#pragma unroll
  for (int axis = AXES - 1; axis >= 0; --axis) {
    const Index above = axis ? rest / Index(layout.count[axis]) : 0;
    const Index index = rest - above * Index(layout.count[axis]);
    rest = above;
    if (axis == ALONG) {
      x = index;
      continue;
    }
    corner += index * Index(layout.stride[axis]);
    out += index * Index(layout.step[axis]);
#pragma unroll
    for (int a = 0; a < 3; ++a)
      if (nth(a, PLACES) == axis) position[a] = affine.first[a] + index;
  }

  Taps fixed[3] = {};
#pragma unroll
  for (int a = 0; a < 3; ++a)
    if (!nth(a, VARIES)) fixed[a] = taps_at(a, position, layout, affine);

  constexpr bool PASSES = nth(0, PLACES) != ALONG && nth(1, PLACES) != ALONG && nth(2, PLACES) != ALONG;
  const Index length = layout.length, lanes = layout.count[ALONG];
  const Index stride = PASSES ? layout.stride[ALONG] : 0, step = ALONG == AXES - 1 ? 1 : layout.step[ALONG];
#pragma unroll 1
  for (; x < length; x += BATCH * lanes) {
    // No branch may separate the loads. So a pixel past the end repeats the last one, and one that
    // is outside reads the block's first value.
    Index column[BATCH];
    Taps taps[BATCH][3];
    bool is_inside[BATCH], any_inside = false;
#pragma unroll
    for (int p = 0; p < BATCH; ++p) {
      column[p] = min(x + p * lanes, length - 1);
      const f64 shifted = __longlong_as_double(SHIFT_BITS | (sizeof(Index) == 4 ? i64(u32(column[p])) : column[p]));
#pragma unroll
      for (int a = 0; a < 3; ++a)
        if (nth(a, PLACES) == ALONG) position[a] = __dadd_rn(shifted, affine.first[a] - SHIFT);
#pragma unroll
      for (int a = 0; a < 3; ++a) taps[p][a] = nth(a, VARIES) ? taps_at(a, position, layout, affine) : fixed[a];
      is_inside[p] = taps[p][0].is_inside & taps[p][1].is_inside & taps[p][2].is_inside;
      any_inside |= is_inside[p];
    }
    if (!any_inside) {
#pragma unroll
      for (int p = 0; p < BATCH; ++p) out[column[p] * step] = outside;
      continue;
    }

    In values[BATCH][VOLUME];
#pragma unroll
    for (int p = 0; p < BATCH; ++p) {
#pragma unroll
      for (int tap = 0; tap < VOLUME; ++tap) {
        const Index offset = corner + column[p] * stride + taps[p][0].offset[tap / (HEIGHT * WIDTH)] +
                             taps[p][1].offset[tap / WIDTH % HEIGHT] + taps[p][2].offset[tap % WIDTH];
        values[p][tap] = in[narrow(is_inside[p] ? offset : 0)];
      }
    }
#pragma unroll
    for (int p = 0; p < BATCH; ++p) {
      const Out pixel = pixel_of(values[p], taps[p]);
      out[column[p] * step] = is_inside[p] ? pixel : outside;
    }
  }
}
