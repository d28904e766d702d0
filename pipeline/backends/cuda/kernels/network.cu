// A rank of a small window, by a selection network that the host made for it.
//
// A thread makes ROWS pixels of a column at once, since their windows share work, and two such
// columns if their values fit one register. Taps are read through the cache.
//
//   NETWORK              the network, as a list of TAP, MIN, MAX and RESULT
//   KZ, KY, KX, PITCH    the window's planes, rows and columns, and the values in a pixel
//   OUTER                axes above a plane; the window's KZ planes are spread over them
//   WINDOW_TAPS          a string with '1' for each tap that is used
//   HOLES                whether holes are left out. They then sort last, the network yields every
//                        rank up to that of a full window, and the count of valid pixels picks one.
//   RANKS                how many ranks the network yields for each pixel
//   MODE, ROWS

#include "order.cuh"

struct Axis { i64 length, first, out, taps; };  // `first` is where out[0] has its first tap
struct Frame {
  Axis y, x;
  i64 strips, bands, band_rows;
  Axis outer[OUTER];
};

#define TAP(n, y, z, x) const Lane v##n = tap(y, z, x);
#define MIN(n, a, b) const Lane v##n = pick<false>(v##a, v##b);
#define MAX(n, a, b) const Lane v##n = pick<true>(v##a, v##b);
#define RESULT(y, ...) put(y, Results{{__VA_ARGS__}});

struct Results { Lane sorted[RANKS]; };

// The valid pixels in the window of row y. `present` has a 16-bit count for each pixel of a lane.
INLINE u32 count_valid(const u32 (&present)[ROWS + KY - 1][KZ][KX], int y) {
  u32 count = 0;
#pragma unroll
  for (int row = 0; row < KY; ++row) {
    u32 in_row = 0;  // summed apart, since the windows of other rows need the same sum
#pragma unroll
    for (int i = 0; i < KZ * KX; ++i)
      if (WINDOW_TAPS[(i / KX * KY + row) * KX + i % KX] == '1') in_row += present[y + row][i / KX][i % KX];
    count += in_row;
  }
  return count;
}

// The mean of pixel p's values at two ranks, which are the same or neighbours.
template <class L> INLINE Out at_ranks(const L (&sorted)[RANKS], int p, int2 ranks) {
  Lane lower = sorted[0], upper = sorted[0];
#pragma unroll
  for (int i = 1; i < RANKS; ++i)
    if (i <= ranks.y) lower = sorted[i - 1], upper = sorted[i];
  const In a = from_lane(lower, p), b = from_lane(upper, p);
  return ranks.x < ranks.y && key_of(a) != key_of(b) ? midpoint(a, b) : to_float<Out>(b);
}

extern "C" __global__ void __launch_bounds__(THREADS)
NAME(ARRAYS, const Frame frame, const In cval
#if HOLES
     , const u8* __restrict__ valid,  // indexed like the input
     const int2* __restrict__ ranks  // by the count of valid pixels: the two ranks to average
#endif
) {
  const u32 strips = frame.strips, bands = frame.bands;
  const int in_width = frame.x.length * PITCH, out_width = frame.x.out * PITCH;
  const int left = blockIdx.x % strips * THREADS * PAIR + threadIdx.x;
  const int band = blockIdx.x / strips % bands * frame.band_rows;
  const u32 plane = blockIdx.x / strips / bands;
  const int in_rows = frame.y.length, bottom = min(frame.y.out, band + frame.band_rows);
  if (left >= out_width) return;

  // Where each of the window's planes and columns is read. The constant is -1 until it is used.
  i64 planes[KZ];
#pragma unroll
  for (int z = 0; z < KZ; ++z) {
    u32 rest = plane, tap = z;
    i64 stride = i64(in_rows) * in_width, start = 0;
    bool outside = false;
#pragma unroll
    for (int d = OUTER - 1; d >= 0; --d) {
      const u32 out = frame.outer[d].out, taps = frame.outer[d].taps;
      const int position = frame.outer[d].first + (d ? rest % out + tap % taps : rest + tap);
      const int index = source_index(position, int(frame.outer[d].length), MODE);
      outside |= MODE == CONSTANT && index < 0;
      start += index * stride;
      stride *= frame.outer[d].length;
      rest /= out;
      tap /= taps;
    }
    planes[z] = outside ? -1 : start;
  }
  int columns[PAIR][KX];  // byte offsets, so that a load needs only one addition
#pragma unroll
  for (int p = 0; p < PAIR; ++p) {
    const int column = min(left + p * THREADS, out_width - 1);
#pragma unroll
    for (int x = 0; x < KX; ++x) {
      const int pixel = source_index(int(frame.x.first) + column / PITCH + x, in_width / PITCH, MODE);
      columns[p][x] = MODE == CONSTANT && pixel < 0 ? -1 : (pixel * PITCH + column % PITCH) * sizeof(In);
    }
  }

#pragma unroll 1
  for (int top = band; top < bottom; top += ROWS) {
    int rows[ROWS + KY - 1];
    const int first = frame.y.first + top;
    if (first >= 0 && first + ROWS + KY - 1 <= in_rows) {
#pragma unroll
      for (int y = 0; y < ROWS + KY - 1; ++y) rows[y] = first + y;
    } else {
#pragma unroll
      for (int y = 0; y < ROWS + KY - 1; ++y) rows[y] = source_index(first + y, in_rows, MODE);
    }
    u32 present[ROWS + KY - 1][KZ][KX] = {};
    const auto tap = [&](int y, int z, int x) {
      const i64 start = planes[z] + i64(rows[y]) * in_width;
      const u8* row = reinterpret_cast<const u8*>(in + start);
      In pixels[PAIR];
#pragma unroll
      for (int p = 0; p < PAIR; ++p) {
        const bool outside = MODE == CONSTANT && (planes[z] < 0 || (rows[y] | columns[p][x]) < 0);
        pixels[p] = outside ? cval : *reinterpret_cast<const In*>(row + u32(columns[p][x]));
#if HOLES
        const u32 is_valid = outside ? 1 : (valid + start)[u32(columns[p][x]) / u32(sizeof(In))];
        present[y][z][x] += is_valid << 16 * p;
        if (!is_valid) pixels[p] = highest();
#endif
      }
      return to_lane(pixels);
    };
    Out* corner = out + (plane * frame.y.out + top) * out_width + left;
    const auto put = [&](int y, const Results& results) {
#pragma unroll
      for (int p = 0; p < PAIR; ++p) {
#if HOLES
        const Out result = at_ranks(results.sorted, p, ranks[u16(count_valid(present, y) >> 16 * p)]);
#else
        const Out result = from_lane(results.sorted[0], p);
#endif
        if (top + y < bottom && left + p * THREADS < out_width)
          corner[i64(y) * out_width + p * THREADS] = result;
      }
    };
    NETWORK
  }
}
