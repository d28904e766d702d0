// A rank of a small window, by a selection network that the host made for it.
//
// A thread makes ROWS pixels of a column at once, since their windows share work, and two such
// columns if their values fit one register. Taps are read through the cache.
//
//   NETWORK              the network, as a list of TAP, MIN, MAX and RESULT
//   KZ, KY, KX, PITCH    the window's planes, rows and columns, and the values in a pixel
//   OUTER                axes above a plane; the window's KZ planes are spread over them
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
#define RESULT(y, n) put(y, v##n);

extern "C" __global__ void __launch_bounds__(THREADS) NAME(ARRAYS, const Frame frame, const In cval) {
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
    const auto tap = [&](int y, int z, int x) {
      const u8* row = reinterpret_cast<const u8*>(in + planes[z] + i64(rows[y]) * in_width);
      In pixels[PAIR];
#pragma unroll
      for (int p = 0; p < PAIR; ++p) {
        const bool outside = MODE == CONSTANT && (planes[z] < 0 || (rows[y] | columns[p][x]) < 0);
        pixels[p] = outside ? cval : *reinterpret_cast<const In*>(row + u32(columns[p][x]));
      }
      return to_lane(pixels);
    };
    Out* corner = out + (plane * frame.y.out + top) * out_width + left;
    const auto put = [&](int y, Lane lane) {
#pragma unroll
      for (int p = 0; p < PAIR; ++p)
        if (top + y < bottom && left + p * THREADS < out_width)
          corner[i64(y) * out_width + p * THREADS] = from_lane(lane, p);
    };
    NETWORK
  }
}
