// The minimum or maximum of a box in a plane, or one after the other, in one pass. That makes an
// erosion, a dilation, an opening or a closing, and with DIFFERENCE a top-hat.
//
// A block marches down a strip, ROWS rows at a time. Each thread takes the extremum along its own
// columns, and keeps the rows that the next batch needs in registers. The batch then goes through
// shared memory, where each thread takes a run of a row, once for each stage. The second stage ends
// along the columns again. Any order of the axes gives the same extremum.
//
//   KY, KX             the box
//   STAGES             1, or 2 if the opposite extremum of the mirrored box follows
//   HIGHER             whether the first stage is the maximum
//   BEFORE_Y, BEFORE_X how many of the first box's rows and columns lie before the pixel
//   DIFFERENCE         1: the result is the input less the second stage; -1: the reverse; 0: neither
//   PITCH              values in a pixel (3 for interleaved RGB)
//   MODE, ROWS
//
// The second stage does not fold its window at an edge. It leaves out what lies beyond, and the
// host sends only windows for which that is the same.

#include "order.cuh"

constexpr int PIXELS = THREADS * PAIR / PITCH;  // of a strip, with its halo
constexpr int STRIP = PIXELS - STAGES * (KX - 1);
constexpr int LEFT = STAGES == 1 ? BEFORE_X : KX - 1;
constexpr int ABOVE = STAGES == 1 ? BEFORE_Y : KY - 1;

// Along the columns, a lane holds a thread's PAIR columns of one row. In shared memory it holds PAIR
// rows of one column, and the channels lie one after the other.
constexpr int LINES = ROWS / PAIR;
constexpr int RUN_READS = round_up(ROWS + KX - 1, 4);
typedef Lane Batch[LINES][odd_multiple(THREADS * PAIR - ROWS + RUN_READS, 4)];

// Widths count pixels. `first_row` and `first_column` are the input under output 0.
struct Frame {
  int in_rows, out_rows, first_row;
  int in_width, out_width, first_column;
  int strips, bands, band_rows;
};

// Unlike `to_lane`, this keeps a -0, which a difference needs. The result is tidied instead.
template <class T> INLINE Lane packed(const T* pixels) {
  if constexpr (PAIR == 2) return to_lane(pixels);
  else return pixels[0];
}

template <class T> INLINE Lane everywhere(T value) {
  const T pixels[2] = {value, value};
  return packed(pixels);
}

// Lane i of the transpose of PAIR lanes.
template <class L> INLINE L transposed(const L* lanes, int i) {
  if constexpr (PAIR == 2) return __byte_perm(lanes[0], lanes[1], i ? 0x7632 : 0x5410);
  else return lanes[0];
}

// out[i] is the extremum of in[i] to in[i + TAPS - 1]. As in van Herk's method, up to TAPS windows
// share their middle, and each adds a suffix of what lies before that and a prefix of what follows.
template <bool UP, int TAPS> INLINE void slide(const Lane* in, Lane (&out)[ROWS]) {
  constexpr int GROUP = smaller(TAPS, ROWS);
#pragma unroll
  for (int start = 0; start < ROWS; start += GROUP) {
    const int count = smaller(GROUP, ROWS - start);
    Lane best = in[start + TAPS - 1];
#pragma unroll
    for (int i = TAPS - 1; i >= 0; --i) {
      if (i < TAPS - 1) best = pick<UP>(best, in[start + i]);
      if (i < count) out[start + i] = best;
    }
#pragma unroll
    for (int i = 1; i < GROUP; ++i) {
      if (i >= count) break;
      best = i > 1 ? pick<UP>(best, in[start + TAPS - 1 + i]) : in[start + TAPS];
      out[start + i] = pick<UP>(out[start + i], best);
    }
  }
}

// A thread's columns: the KY - 1 rows before a batch, and then the batch.
struct History {
  Lane rows[KY - 1 + ROWS] = {};

  INLINE void move_on() {
#pragma unroll
    for (int i = 0; i < KY - 1; ++i) rows[i] = rows[i + ROWS];
  }

  INLINE Lane& operator[](int r) { return rows[KY - 1 + r]; }
};

// Takes the extremum along a thread's run of a row. `amend` may change each result, given its slot.
template <bool UP, class Amend> INLINE void along_rows(const Batch& from, Batch& to, Amend amend) {
  const int line = threadIdx.x % LINES, slot = threadIdx.x / LINES * ROWS;
  Lane window[RUN_READS], run[ROWS];
  load_packs<4>(&from[line][slot], window);
  slide<UP, KX>(window, run);
  amend(run, slot);
#pragma unroll
  for (int i = 0; i < ROWS; i += 4) Pack<Lane, 4>::store(&to[line][slot + i], run + i);
  __syncthreads();
}

template <class T> INLINE Out result_of(T filtered, T original, Finisher& finish,
                                        const Constants& constants, Real other) {
  if constexpr (DIFFERENCE == 0) {
    return tidy(filtered);
  } else {
    const T own = tidy(filtered), a = DIFFERENCE > 0 ? original : own, b = DIFFERENCE > 0 ? own : original;
    if constexpr (PAIR == 2) return finish(Real(int(a) - int(b)), constants, other);
    else return finish(pointwise('s', to_float<Real>(b), -1, 1, to_float<Real>(a)), constants, other);
  }
}

// `cval` is the first stage's constant, and `beyond` what the second stage sees outside the image.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
NAME(ARRAYS, const Frame frame, const In cval, const In beyond) {
  static_assert(2 * sizeof(Batch) == SHARED_BYTES, "the host lays shared memory out alike");
  extern __shared__ __align__(16) u8 memory[];
  Batch* const shared = reinterpret_cast<Batch*>(memory);

  const int left = blockIdx.x % frame.strips * STRIP;
  const int top = blockIdx.x / frame.strips % frame.bands * frame.band_rows;
  const i64 plane = blockIdx.x / frame.strips / frame.bands;
  const int height = min(frame.band_rows, frame.out_rows - top);
  const int first_row = frame.first_row + top - ABOVE, first_column = frame.first_column + left - LEFT;
  const int in_stride = frame.in_width * PITCH, out_stride = frame.out_width * PITCH;
  in += plane * frame.in_rows * in_stride;

  // Where each of the thread's columns is read, and where it is put into and taken from a batch.
  int columns[PAIR], slots[PAIR], result_slots[PAIR];
  bool writes[PAIR];
#pragma unroll
  for (int p = 0; p < PAIR; ++p) {
    const int value = min(interleaved(p, 1), PIXELS * PITCH - 1), pixel = value / PITCH;
    const int x = source_index(first_column + pixel, frame.in_width, MODE);
    columns[p] = MODE == CONSTANT && x < 0 ? -1 : x * PITCH + value % PITCH;
    slots[p] = value == interleaved(p, 1) ? value % PITCH * PIXELS + pixel : interleaved(p, 1);
    writes[p] = value == interleaved(p, 1) && u32(pixel - LEFT) < min(STRIP, frame.out_width - left);
    result_slots[p] = writes[p] ? slots[p] - LEFT : slots[p];
  }

  Pack<In, 1> next[ROWS][PAIR];
  const auto fetch = [&](int y) {
    if (y >= 0 && y + ROWS <= frame.in_rows) {
#pragma unroll
      for (int p = 0; p < PAIR; ++p) {
        const In* from = in + i64(y) * in_stride + max(columns[p], 0);
#pragma unroll
        for (int r = 0; r < ROWS; ++r, from += in_stride) next[r][p].load(from);
      }
    } else {
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        const In* row = in + i64(near_index(y + r, frame.in_rows, MODE)) * in_stride;
#pragma unroll
        for (int p = 0; p < PAIR; ++p) next[r][p].load(row + max(columns[p], 0));
      }
    }
  };

  Finisher finish;
  History inputs, firsts;
  fetch(first_row);

  // `done` is the output row that the batch's first row completes.
#pragma unroll 1
  for (int done = -STAGES * (KY - 1), y = first_row, side = 0; done < height; done += ROWS, y += ROWS) {
    Lane lanes[ROWS];
    inputs.move_on();
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      In pixels[PAIR];
#pragma unroll
      for (int p = 0; p < PAIR; ++p) {
        next[r][p].copy_to(pixels + p);
        if (MODE == CONSTANT && (columns[p] < 0 || u32(y + r) >= u32(frame.in_rows))) pixels[p] = cval;
      }
      inputs[r] = packed(pixels);
    }
    if (done + ROWS < height) fetch(y + ROWS);
    slide<HIGHER, KY>(inputs.rows, lanes);
#pragma unroll
    for (int line = 0; line < LINES; ++line) {
#pragma unroll
      for (int p = 0; p < PAIR; ++p) shared[side][line][slots[p]] = transposed(lanes + line * PAIR, p);
    }
    __syncthreads();

    along_rows<HIGHER>(shared[side], shared[side ^ 1], [&](Lane* run, int slot) {
      const int x = first_column + BEFORE_X;
      const bool inside = x >= 0 && x + PIXELS <= frame.in_width;
      if (inside || STAGES == 1 || MODE == WRAP) return;
#pragma unroll
      for (int i = 0; i < ROWS; ++i)
        if (u32(x + (PITCH > 1 ? (slot + i) % PIXELS : slot + i)) >= u32(frame.in_width)) run[i] = everywhere(beyond);
    });
    if constexpr (STAGES == 2) along_rows<!HIGHER>(shared[side ^ 1], shared[side], [](Lane*, int) {});
    const Batch& filtered = shared[side ^ (STAGES == 1)];
    side ^= STAGES == 2;  // the next batch goes where no thread is still reading
#pragma unroll
    for (int line = 0; line < LINES; ++line) {
      Lane own[PAIR];
#pragma unroll
      for (int p = 0; p < PAIR; ++p) own[p] = filtered[line][result_slots[p]];
#pragma unroll
      for (int p = 0; p < PAIR; ++p) lanes[line * PAIR + p] = transposed(own, p);
    }

    if constexpr (STAGES == 2) {
      const int row = y - (KY - 1) + BEFORE_Y;
      if (MODE != WRAP && (row < 0 || row + ROWS > frame.in_rows)) {
#pragma unroll
        for (int r = 0; r < ROWS; ++r)
          if (u32(row + r) >= u32(frame.in_rows)) lanes[r] = everywhere(beyond);
      }
      firsts.move_on();
#pragma unroll
      for (int r = 0; r < ROWS; ++r) firsts[r] = lanes[r];
      slide<!HIGHER, KY>(firsts.rows, lanes);
    }

    const i64 corner = (plane * frame.out_rows + top + done) * out_stride + (left - LEFT) * PITCH;
#pragma unroll
    for (int p = 0; p < PAIR; ++p) {
      const i64 at = corner + interleaved(p, 1);
      Out* to = out + at;
      const auto write = [&](int r) {
        const Real with = other_at(other + at, r * out_stride);
        *to = result_of(from_lane(lanes[r], p), from_lane(inputs.rows[r], p), finish, constants, with);
      };
      if (!writes[p] || done + ROWS <= 0) continue;
      if (done >= 0 && done + ROWS <= height) {
#pragma unroll
        for (int r = 0; r < ROWS; ++r, to += out_stride) write(r);
      } else {
#pragma unroll
        for (int r = 0; r < ROWS; ++r, to += out_stride)
          if (u32(done + r) < u32(height)) write(r);
      }
    }
  }
  finish.report(tally);
}
