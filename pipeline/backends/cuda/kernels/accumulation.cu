// Folds each line of a strided view into arrays of state, one thread to a line and in ascending
// order. accumulation.py explains the tasks, and keys.py the keys. `out` is not used.
//
//   EXTREME, SUM, VALID_SUM or DIGITS   the task
//   Out          the element type of the first array of state
//   AXES         the number of axes besides the one that is folded
//   TRANSPOSES   whether a warp reads along its lines, and passes them through shared memory
//   KEY_FLIP, KEY_MAGNITUDE, KEY_INFINITY, KEY_NAN, KEY_NAN_KEY

struct Dim { i64 length, stride, step; };

struct Layout {
  i64 lines, blocks;            // blocks: those that share a segment
  i64 length, segment, stride;  // of a line; a thread takes one segment of it
  i64 weight, shift, digit_stride;
  Dim dims[AXES];
};

#if defined(EXTREME) || defined(DIGITS)
INLINE bool is_nan(In bits) { return In(bits & In(KEY_MAGNITUDE)) > In(KEY_INFINITY); }

// Negative floats sort in the reverse order of their bits. This is its own inverse.
INLINE In turned(In bits) { return bits > In(KEY_MAGNITUDE) ? In(bits ^ In(KEY_MAGNITUDE)) : bits; }

INLINE In key_of(In bits) { return is_nan(bits) ? In(KEY_NAN_KEY) : In(turned(bits) ^ In(KEY_FLIP)); }
#endif

// A `Fold` starts from the state at `to`, is given each value of its line, and stores the state.
#if defined(EXTREME)
#define STATE Out* first
#define STATE_NAMES first

struct Fold {
  In most;

  INLINE Fold(const Layout&, i64 to, STATE) : most(key_of(first[to])) {}

  INLINE void add(In bits) {
    const In key = key_of(bits);
    most = key > most ? key : most;
  }

  INLINE void store(const Layout&, i64 to, STATE) const {
    const In bits = turned(In(most ^ In(KEY_FLIP)));
    first[to] = is_nan(bits) ? In(KEY_NAN) : bits;
  }
};

#elif defined(DIGITS)
#define STATE const Out* first, Out* above, u32* counts
#define STATE_NAMES first, above, counts

__shared__ u32 digit_counts[16][THREADS];

struct Fold {
  Out prefix, least = ~Out(0);
  int shift;

  INLINE Fold(const Layout& layout, i64 to, STATE) : prefix(first[to]), shift(layout.shift) {
#pragma unroll
    for (int digit = 0; digit < 16; ++digit) digit_counts[digit][threadIdx.x] = 0;
  }

  INLINE void add(In bits) {
    const Out key = key_of(bits), digits = key >> shift;
    if (!is_nan(bits) && digits >> 4 == prefix) ++digit_counts[digits & 15][threadIdx.x];
    if (!is_nan(bits) && digits >> 4 > prefix) least = min(least, key);
  }

  INLINE void store(const Layout& layout, i64 to, STATE) const {
#pragma unroll
    for (int digit = 0; digit < 16; ++digit) {
      const u32 count = digit_counts[digit][threadIdx.x];
      if (count) atomicAdd(counts + to + digit * layout.digit_stride, count * u32(layout.weight));
    }
    if (shift == 0) atomicMin(above + to, least);
  }
};

#else
#if defined(VALID_SUM)
#define STATE Out* first, i64* counts
#define STATE_NAMES first, counts
#else
#define STATE Out* first
#define STATE_NAMES first
#endif

struct Fold {
  Out sum;
  i64 count = 0;

  INLINE Fold(const Layout&, i64 to, STATE) : sum(first[to]) {}

  INLINE void add(In stored) {
    const Out value = to_float<Out>(stored);
#if defined(VALID_SUM)
    if (value != value) return;
#endif
    sum += value;
    ++count;
  }

  INLINE void store(const Layout& layout, i64 to, STATE) const {
    first[to] = sum;
#if defined(VALID_SUM)
    counts[to] += count * layout.weight;
#endif
  }
};
#endif

constexpr int WARP = 32, BATCH = 16;  // BATCH: the loads that a thread issues together

extern "C" __global__ void __launch_bounds__(THREADS)
NAME(ARRAYS, const Layout layout, STATE) {
  const int lane = threadIdx.x % WARP;
  const i64 line = i64(blockIdx.x % u32(layout.blocks)) * THREADS + threadIdx.x;
  // A warp that transposes needs all its threads. Those past the end repeat the last line.
  if (line - (TRANSPOSES ? lane : 0) >= layout.lines) return;

  const i64 begin = blockIdx.x / u32(layout.blocks) * layout.segment, stride = layout.stride;
  i64 left = min(layout.segment, layout.length - begin);
  i64 rest = min(line, layout.lines - 1), from = begin * stride, to = 0;
#pragma unroll
  for (int axis = AXES - 1; axis >= 0; --axis) {
    const Dim dim = layout.dims[axis];
    const i64 above = axis && rest >= dim.length ? rest / dim.length : 0, index = rest - above * dim.length;
    from += index * dim.stride;
    to += index * dim.step;
    rest = above;
  }

  Fold fold(layout, to, STATE_NAMES);
#if TRANSPOSES
  constexpr int PADDING = sizeof(In) < 4 ? 4 / sizeof(In) : 1;  // against bank conflicts
  __shared__ In tile[THREADS][WARP + PADDING];
  __shared__ i64 starts[THREADS];
  const int top = threadIdx.x - lane;
  starts[threadIdx.x] = from;
  for (i64 done = 0; left > 0; done += WARP, left -= WARP) {
    const int count = min(left, i64(WARP));
    const In* column = in + (done + min(lane, count - 1)) * stride;
    __syncwarp();
    In values[WARP];
#pragma unroll
    for (int row = 0; row < WARP; ++row) values[row] = column[starts[top + row]];
#pragma unroll
    for (int row = 0; row < WARP; ++row) tile[top + row][lane] = values[row];
    __syncwarp();
    if (count == WARP) {
#pragma unroll
      for (int i = 0; i < WARP; ++i) fold.add(tile[threadIdx.x][i]);
    } else {
      for (int i = 0; i < count; ++i) fold.add(tile[threadIdx.x][i]);
    }
  }
#else
  for (; left >= BATCH; left -= BATCH, from += BATCH * stride) {
    In values[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) values[i] = in[from + i * stride];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) fold.add(values[i]);
  }
#pragma unroll 4
  for (int i = 0; i < int(left); ++i) fold.add(in[from + i * stride]);
#endif
  if (line < layout.lines) fold.store(layout, to, STATE_NAMES);
}
