// SWEEPS sweeps of a small mask over planes, for one read and one write.
//
// A warp marches down a strip of columns, of which each lane has COLUMNS. For each sweep it keeps
// the last rows in registers, so a row that arrives yields one of the first sweep, that yields one
// of the second, and so on. Lanes get their neighbours' columns by shuffles. Each sweep spoils
// another RX columns at the strip's sides, so neighbouring strips overlap by two margins.
//
//   RY, RX    the mask's reach; MASK has a bit for each of its taps that counts, row by row
//   EDGE_Y, EDGE_X   the modes beyond a plane's first and last rows, and beyond its sides
//   FIXED     whether the pixels within reach of its edge keep their values
//   ALIGNED   whether rows start at multiples of 16 bytes

#include "magnitude.cuh"

constexpr int HIGH = 2 * RY + 1, WIDE = 2 * RX + 1, STRIP = 32 * COLUMNS;
constexpr int MARGIN = round_up(SWEEPS * RX, COLUMNS), OWN = STRIP - 2 * MARGIN;
constexpr int AT_ONCE = 16 / sizeof(Real), AHEAD = 2;
constexpr bool FOLDS_Y = !FIXED && EDGE_Y != CONSTANT && EDGE_Y != WRAP;
constexpr bool FOLDS_X = !FIXED && EDGE_X != CONSTANT && EDGE_X != WRAP;

struct Numbers { Real weights[HIGH * WIDE], offset, cval; };
// The changes count within the rows and the columns from `first` up to `last`.
struct Sizes { i64 planes, rows, columns, band, first_row, last_row, first_column, last_column; };
struct alignas(16) Run { Real values[AT_ONCE]; };

INLINE int loaded_for(int at, int length, int edge) {
  if (edge != WRAP) return min(max(at, 0), length - 1);
  return at >= 0 && at < length ? at : (at % length + length) % length;
}

INLINE int folded(int at, int length, int edge) {
  if (edge == NEAREST) return min(max(at, 0), length - 1);
  const int repeats = edge == REFLECT;
  return at < 0 ? -at - repeats : at >= length ? 2 * length - 2 + repeats - at : at;
}

extern "C" __global__ void __launch_bounds__(THREADS)
NAME(const Real* __restrict__ in, Real* __restrict__ out, Bits* changes, const Numbers numbers,
     const Sizes sizes) {
  __shared__ Real exchanged[FOLDS_X ? THREADS / 32 : 1][FOLDS_X ? STRIP : 1];
  const int rows = sizes.rows, columns = sizes.columns, lane = threadIdx.x % 32;
  const int strips = (columns + OWN - 1) / OWN, bands = (rows + sizes.band - 1) / sizes.band;
  const i64 warp = i64(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32;
  const i64 plane = warp / strips / bands;
  if (plane >= sizes.planes) return;
  in += plane * rows * columns;
  out += plane * rows * columns;
  const int left = int(warp % strips) * OWN - MARGIN, x = left + lane * COLUMNS;
  const int top = int(warp / strips % bands) * sizes.band, bottom = min(top + int(sizes.band), rows);
  const int first_row = max(top, int(sizes.first_row)), last_row = min(bottom, int(sizes.last_row));
  const bool is_own = x >= left + MARGIN && x < left + MARGIN + OWN;
  const bool is_wide = ALIGNED && x >= 0 && x + COLUMNS <= columns;
  const bool meets_edge = left < 0 || left + STRIP + RX > columns;

  int sources[COLUMNS];
  // Is_apart: in the fixed border, or else outside the image.
  bool counts[COLUMNS], is_apart[COLUMNS];
#pragma unroll
  for (int c = 0; c < COLUMNS; c++) {
    const int rim = FIXED ? RX : 0;
    sources[c] = loaded_for(x + c, columns, EDGE_X);
    counts[c] = is_own && x + c >= sizes.first_column && x + c < sizes.last_column;
    is_apart[c] = x + c < rim || x + c >= columns - rim;
  }

  auto load = [&](int y, Real (&row)[COLUMNS]) {
    const Real* start = in + i64(loaded_for(y, rows, EDGE_Y)) * columns;
    if (is_wide) {
#pragma unroll
      for (int c = 0; c < COLUMNS; c += AT_ONCE) {
        const Run run = *reinterpret_cast<const Run*>(start + x + c);
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) row[c + i] = run.values[i];
      }
    } else {
#pragma unroll
      for (int c = 0; c < COLUMNS; c++) row[c] = start[sources[c]];
    }
  };

  Real windows[SWEEPS][HIGH][COLUMNS + 2 * RX] = {}, coming[AHEAD][COLUMNS];
  Bits largest[SWEEPS] = {};
#pragma unroll
  for (int i = 0; i < AHEAD; i++) load(top - SWEEPS * RY + i, coming[i]);

  for (int arrived = top - SWEEPS * RY; arrived < bottom + SWEEPS * RY; arrived++) {
    Real row[COLUMNS];
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
      row[c] = coming[0][c];
#pragma unroll
      for (int i = 1; i < AHEAD; i++) coming[i - 1][c] = coming[i][c];
    }
    load(arrived + AHEAD, coming[AHEAD - 1]);

#pragma unroll
    for (int sweep = 0; sweep < SWEEPS; sweep++) {
      auto& window = windows[sweep];
      const int y = arrived - (sweep + 1) * RY;  // the index of the row that this sweep yields
      if (EDGE_Y == CONSTANT || EDGE_X == CONSTANT) {
        const bool is_outside = EDGE_Y == CONSTANT && (y + RY < 0 || y + RY >= rows);
#pragma unroll
        for (int c = 0; c < COLUMNS; c++) {
          if ((EDGE_X == CONSTANT && is_apart[c]) || is_outside) row[c] = numbers.cval;
        }
      }
#pragma unroll
      for (int c = 0; c < COLUMNS + 2 * RX; c++) {
#pragma unroll
        for (int r = 1; r < HIGH; r++) window[r - 1][c] = window[r][c];
        const int own = c - RX;
        const Real value = row[(own + COLUMNS) % COLUMNS];
        window[HIGH - 1][c] = own < 0          ? __shfl_up_sync(~0u, value, 1)
                              : own >= COLUMNS ? __shfl_down_sync(~0u, value, 1)
                                               : value;
      }
      if (FOLDS_X && RX && meets_edge) {
        Real* shared = exchanged[threadIdx.x / 32];
        __syncwarp();
#pragma unroll
        for (int c = 0; c < COLUMNS; c++) shared[lane * COLUMNS + c] = row[c];
        __syncwarp();
#pragma unroll
        for (int c = 0; c < COLUMNS + 2 * RX; c++) {
          const int from = folded(x + c - RX, columns, EDGE_X) - left;
          window[HIGH - 1][c] = shared[min(max(from, 0), STRIP - 1)];
        }
      }
      const bool is_near_edge = y < RY || y >= rows - RY;
      if (FOLDS_Y && RY && is_near_edge && y >= 0 && y < rows) {
#pragma unroll
        for (int r = 0; r < HIGH; r++) {
          const int from = folded(y + r - RY, rows, EDGE_Y) - y + RY;
#pragma unroll
          for (int other = 0; other < HIGH; other++) {
#pragma unroll
            for (int c = 0; c < COLUMNS + 2 * RX; c++) {
              if (r != RY && other == from) window[r][c] = window[other][c];
            }
          }
        }
      }
#pragma unroll
      for (int c = 0; c < COLUMNS; c++) {
        const Real old = window[RY][c + RX];
        Real sum = numbers.offset;
#pragma unroll
        for (int tap = 0; tap < HIGH * WIDE; tap++) {
          if (MASK >> tap & 1) {
            sum = multiply_add(numbers.weights[tap], window[tap / WIDE][c + tap % WIDE], sum);
          }
        }
        row[c] = FIXED && (is_near_edge || is_apart[c]) ? old : sum;
        const Bits change = change_between(old, row[c]);
        if (counts[c] && y >= first_row && y < last_row && change > largest[sweep]) {
          largest[sweep] = change;
        }
      }
    }

    const int y = arrived - SWEEPS * RY;
    if (is_own && y >= top) {
      Real* start = out + i64(y) * columns + x;
#pragma unroll
      for (int c = 0; c < COLUMNS; c += AT_ONCE) {
        Run run;
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
          run.values[i] = row[c + i];
          if (!is_wide && x + c + i < columns) start[c + i] = row[c + i];
        }
        if (is_wide) *reinterpret_cast<Run*>(start + c) = run;
      }
    }
  }

#pragma unroll
  for (int sweep = 0; sweep < SWEEPS; sweep++) note_largest(largest[sweep], changes + sweep);
}
