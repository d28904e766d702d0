// The minimum or maximum of a line of any length, at a cost that hardly depends on it.
//
//   HIGHER     whether it is the maximum
//   ALONG_ROW  1: by doubling, in shared memory. The extremum of 4n pixels is that of four runs of n.
//              0: by van Herk's method, with threads across the axis. Cut into segments as long as
//              the window, every window is the end of one segment and the start of the next.
//   V, PACK    across the axis: values for each thread, and in one aligned access
//   MODE       the edge mode

#include "order.cuh"

// The array is (planes, length, inner). `first` is where output 0 has its first tap.
struct Frame { i64 planes, length, first, out, inner, taps, pieces, piece; };

#if ALONG_ROW

// A block takes a piece of a row, or of two rows if their values fit one register.
extern "C" __global__ void __launch_bounds__(THREADS) NAME(ARRAYS, const Frame frame, const In cval) {
  extern __shared__ __align__(16) u8 memory[];
  const u32 pieces = frame.pieces;
  const int pitch = frame.inner, taps = frame.taps;
  const i64 row = i64(blockIdx.x / pieces) * PAIR, left = blockIdx.x % pieces * frame.piece;
  const int width = min(frame.piece, frame.out - left) * pitch;
  int count = width + (taps - 1) * pitch;
  Lane* runs = reinterpret_cast<Lane*>(memory);
  Lane* longer = runs + count;

  const In* rows[PAIR];
#pragma unroll
  for (int p = 0; p < PAIR; ++p) rows[p] = in + min(row + p, frame.planes - 1) * frame.length * pitch;
  const auto stage = [&](int i, i64 column) {
    In pixels[PAIR];
#pragma unroll
    for (int p = 0; p < PAIR; ++p) pixels[p] = MODE == CONSTANT && column < 0 ? cval : rows[p][column];
    runs[i] = to_lane(pixels);
  };
  const i64 first = frame.first + left;
  const int from = max(-first, i64(0)) * pitch;
  const int to = min(i64(count), (frame.length - first) * pitch);
#pragma unroll 8
  for (int i = from + threadIdx.x; i < to; i += THREADS) stage(i, first * pitch + i);
  for (int j = threadIdx.x; j < from + count - to; j += THREADS) {
    const int i = j < from ? j : j - from + to;
    const i64 pixel = source_index(first + i / pitch, frame.length, MODE);
    stage(i, pixel < 0 ? -1 : pixel * pitch + i % pitch);
  }

  for (int span = 1;; span *= 4) {
    __syncthreads();
    const int c = (min(4 * span, taps) - span) * pitch, a = min(span * pitch, c), b = min(2 * a, c);
    const auto run_at = [&](int i) {
      return pick<HIGHER>(pick<HIGHER>(runs[i], runs[i + a]), pick<HIGHER>(runs[i + b], runs[i + c]));
    };
    if (4 * span >= taps) {
      Out* start = out + (row * frame.out + left) * pitch;
#pragma unroll 4
      for (int i = threadIdx.x; i < width; i += THREADS) {
        const Lane lane = run_at(i);
#pragma unroll
        for (int p = 0; p < PAIR; ++p)
          if (row + p < frame.planes) start[p * frame.out * pitch + i] = from_lane(lane, p);
      }
      return;
    }
    count -= c;
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += THREADS) longer[i] = run_at(i);
    Lane* const spent = runs;
    runs = longer;
    longer = spent;
  }
}

#else

constexpr int LANES = V / PAIR;
constexpr int BATCH = 8;  // rows in flight

struct Row {
  Lane lanes[LANES];

  INLINE void include(const Row& row) {
#pragma unroll
    for (int i = 0; i < LANES; ++i) lanes[i] = pick<HIGHER>(lanes[i], row.lanes[i]);
  }
};

// A thread's V values of each row: one pack, or single values 32 apart.
struct Columns {
  int offsets[V / PACK];  // an offset past the row's end repeats the first, which is harmless

  INLINE Row read(const In* row) const {
    In pixels[V];
#pragma unroll
    for (int i = 0; i < V / PACK; ++i) {
      Pack<In, PACK> pack;
      pack.load(row + offsets[i]);
      pack.copy_to(pixels + i * PACK);
    }
    return of(pixels);
  }

  static INLINE Row of(const In* pixels) {
    Row row;
#pragma unroll
    for (int i = 0; i < LANES; ++i) row.lanes[i] = to_lane(pixels + i * PAIR);
    return row;
  }

  INLINE void write(Out* to, const Row& row) const {
    In pixels[V];
#pragma unroll
    for (int i = 0; i < V; ++i) pixels[i] = from_lane(row.lanes[i / PAIR], i % PAIR);
#pragma unroll
    for (int i = 0; i < V / PACK; ++i) Pack<In, PACK>::store(to + offsets[i], pixels + i * PACK);
  }
};

// A thread computes one segment. It scans the segment backwards, leaving the extremum of each
// suffix in `out`, and then scans the next one forwards.
extern "C" __global__ void __launch_bounds__(THREADS) NAME(ARRAYS, const Frame frame, const In cval) {
  const i64 packs = frame.inner / PACK;
  const i64 across = PACK == V ? packs : packs / (32 * V) * 32 + min(packs % (32 * V), i64(32));
  const i64 thread = i64(blockIdx.x) * THREADS + threadIdx.x, slot = thread % across;
  const i64 top = thread / across % frame.pieces * frame.taps, plane = thread / across / frame.pieces;
  if (plane >= frame.planes) return;
  const i64 column = PACK == V ? slot * V : slot / 32 * 32 * V + slot % 32;
  const int taps = frame.taps, height = min(frame.taps, frame.out - top);

  Columns columns;
#pragma unroll
  for (int i = 0; i < V / PACK; ++i) columns.offsets[i] = column + 32 * i < frame.inner ? 32 * i : 0;
  In constant[V];
#pragma unroll
  for (int i = 0; i < V; ++i) constant[i] = cval;
  const In* line = in + plane * frame.length * frame.inner + column;
  Out* segment = out + (plane * frame.out + top) * frame.inner + column;

  // The window's rows from `start` on, in steps of `step`. Those past the last needed are harmless.
  const auto fetch = [&](Row (&rows)[BATCH], int start, int step) {
    const i64 first = frame.first + top + start, last = first + (BATCH - 1) * step;
    if (min(first, last) >= 0 && max(first, last) < frame.length) {
#pragma unroll
      for (int r = 0; r < BATCH; ++r) rows[r] = columns.read(line + (first + r * step) * frame.inner);
    } else {
#pragma unroll
      for (int r = 0; r < BATCH; ++r) {
        const i64 y = source_index(first + r * step, frame.length, MODE);
        rows[r] = y < 0 ? Columns::of(constant) : columns.read(line + y * frame.inner);
      }
    }
  };

  Row rows[BATCH], ends[BATCH], best;
  for (int y = taps - 1; y >= 0; y -= BATCH) {
    fetch(rows, y, -1);
    if (y == taps - 1) best = rows[0];
#pragma unroll
    for (int r = 0; r < BATCH; ++r) {
      best.include(rows[r]);
      if (y - r >= 0 && y - r < height) columns.write(segment + (y - r) * frame.inner, best);
    }
  }
  for (int y = 1; y < height; y += BATCH) {
    fetch(rows, taps + y - 1, 1);
#pragma unroll
    for (int r = 0; r < BATCH; ++r) ends[r] = columns.read(segment + min(y + r, height - 1) * frame.inner);
    if (y == 1) best = rows[0];
#pragma unroll
    for (int r = 0; r < BATCH; ++r) {
      best.include(rows[r]);
      ends[r].include(best);
      if (y + r < height) columns.write(segment + (y + r) * frame.inner, ends[r]);
    }
  }
}

#endif
