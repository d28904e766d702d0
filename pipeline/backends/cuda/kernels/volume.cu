// Three lines in one pass: along the rows, the columns and the depth, in that order. Several such
// branches can share the pass, and their results are then blended from first to last.
//
// A block marches through the depth with a tile of a plane, and three planes are under way at once.
// The newest is converted into shared memory with its halo. The one before it is filtered along its
// rows, and stored transposed. From the oldest, each thread filters V neighbours in a column, and
// adds them to its partial sums along the depth. Those stay in registers, as in march.cu.
//
// The sums leave room for only a few warps, which cannot hide each other's waits. So the loop avoids
// branches, which lets the compiler fill those waits with multiply-adds. A thread that has no work
// of its own in some part repeats another's, and stores the same value.
//
//   KZ, KY, KX     the lengths of the lines
//   ROW_OF         a string with a digit for each branch: which of the row lines it starts with
//   ROW_LINES      the number of different row lines
//   BLEND          the letter of the pointwise step that blends two branches
//   MODE           the edge mode
//   TILE_X, V      the tile's width, and the outputs for each thread
//   RAGGED         whether the output's height is not a multiple of V
//   LOAD           elements in one global load; above 1, every row is aligned to it
//   SKIP           columns that are staged before the tile's first tap, so that loads are aligned
//   RESIDENT       blocks that must fit on a multiprocessor

constexpr int BRANCHES = sizeof(ROW_OF) - 1;
constexpr int PACK = 16 / sizeof(Sum);
constexpr int TILE_Y = THREADS / TILE_X * V;
constexpr int HEIGHT = TILE_Y + KY - 1;
constexpr int WIDTH = round_up(SKIP + TILE_X + KX - 1, LOAD);

// Lines in shared memory are an odd number of packs long, so that threads which each read their own
// line meet in no bank.
constexpr int COLUMN_PACK = smaller(V, PACK);
constexpr int ROW = odd_multiple(WIDTH, PACK);
constexpr int COLUMN = odd_multiple(HEIGHT, COLUMN_PACK);

// There are two of these. Each step writes one and reads the other, so it needs only one barrier.
struct Side {
  Sum staged[HEIGHT][ROW];
  Sum columns[ROW_LINES][TILE_X][COLUMN];
};

// The planes are (any, depth, between). Each `first` is where output 0 has its first tap.
struct Frame {
  int in_depth, out_depth, first_plane, between;
  int in_rows, out_rows, first_row;
  int in_width, out_width, first_column;
  int strips, tiers, bands, band_planes;
};

struct Branch {
  Sum y[KY], z[KZ];
  Sum scale, offset;  // applied to the branch's result
  Sum a, b;  // the constants of the blend
};

struct Weights {
  Sum x[ROW_LINES][KX];
  Branch branches[BRANCHES];
  Sum cval_x, cval_y, cval_z;
};

template <class T> INLINE T* moved(T* pointer, i64 bytes) { return (T*)((const u8*)pointer + bytes); }

// Like `Pack::unpack`, but a small integer becomes the low bytes of the float 2^23, which is then
// subtracted. That is one instruction more than a conversion, yet the kernel measures 5% faster.
template <class T> INLINE void widen(const Pack<T, LOAD>& pack, Sum (&to)[LOAD]) {
  if constexpr (is_float<T> || sizeof(T) > 2 || !same<Sum, f32>) {
    pack.unpack(to);
  } else {
    constexpr int EACH = 4 / sizeof(T);
    constexpr u32 SIGNS = !Limits<T>::is_signed ? 0 : EACH == 2 ? 0x80008000 : 0x80808080;
    u32 words[(LOAD + EACH - 1) / EACH] = {};
    memcpy(words, &pack.bits, sizeof(pack.bits));
#pragma unroll
    for (int i = 0; i < LOAD; ++i) {
      const u32 bytes = EACH == 2 ? 0x7610 + i % 2 * 0x22 : 0x7650 + i % 4;
      const f32 large = __uint_as_float(__byte_perm(words[i / EACH] ^ SIGNS, 0x4b000000, bytes));
      to[i] = large - (0x1p23f - Limits<T>::low);
    }
  }
}

// Brings a thread's share of a tile and its halo into shared memory: one pack of every STEP-th row.
struct Reader {
  static constexpr int ACROSS = WIDTH / LOAD;
  static constexpr int STEP = THREADS / ACROSS;
  static constexpr int LOADS = (HEIGHT + STEP - 1) / STEP;

  u32 offsets[LOADS];  // in bytes, so that a load needs only one addition
  Sum *to, *last;  // where the first and the last pack go
  bool folds, is_right;  // whether the pack lies beyond an edge and differs from its source, and where
  Pack<In, LOAD> held[LOADS];

  INLINE Reader(Side& side, const Frame& frame, int top, int left) {
    const int row = min(threadIdx.x / ACROSS, STEP - 1), column = threadIdx.x % ACROSS * LOAD;
    const int x = max(source_index(left + column, frame.in_width, MODE), 0);
    // A reflection that has been reflected again is the right way round.
    folds = MODE == REFLECT ? x % LOAD : u32(left + column) >= u32(frame.in_width);
    is_right = left + column > 0;
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const int y = source_index(top + min(row + i * STEP, HEIGHT - 1), frame.in_rows, MODE);
      offsets[i] = (max(y, 0) * frame.in_width + x - x % LOAD) * u32(sizeof(In));
    }
    to = &side.staged[row][column];
    last = &side.staged[min(row + (LOADS - 1) * STEP, HEIGHT - 1)][column];
  }

  INLINE void fetch(const In* plane) {
#pragma unroll
    for (int i = 0; i < LOADS; ++i) held[i].load(moved(plane, offsets[i]));
  }

  // A pack beyond an edge is made from one pack inside. That holds for every mode but MIRROR, for
  // which LOAD is 1.
  INLINE Pack<In, LOAD> folded(Pack<In, LOAD> pack) const {
    In own[LOAD], pixels[LOAD];
    pack.copy_to(own);
#pragma unroll
    for (int j = 0; j < LOAD; ++j)
      pixels[j] = MODE == REFLECT ? own[LOAD - 1 - j] : is_right ? own[LOAD - 1] : own[0];
    if (folds) memcpy(&pack.bits, pixels, sizeof(pixels));
    return pack;
  }

  template <bool AT_EDGE> INLINE void share(Sum cval) const {
    constexpr int PART = smaller(LOAD, PACK);
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      Sum values[LOAD];
      widen(AT_EDGE && MODE != CONSTANT ? folded(held[i]) : held[i], values);
#pragma unroll
      for (int j = 0; j < LOAD; ++j)
        if (AT_EDGE && MODE == CONSTANT && folds) values[j] = cval;
#pragma unroll
      for (int j = 0; j < LOAD; j += PART)
        Pack<Sum, PART>::store((i < LOADS - 1 ? to + i * STEP * ROW : last) + j, values + j);
    }
  }

  INLINE void change_sides(int bytes) { to = moved(to, bytes), last = moved(last, bytes); }
};

template <int TAPS, int N>
INLINE void correlate(const Sum (&weights)[TAPS], const Sum* window, Sum (&sums)[N]) {
#pragma unroll
  for (int k = 0; k < TAPS; ++k) {
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = multiply_add(weights[k], window[i + k], k ? sums[i] : Sum(0));
  }
}

// The shortest run with which the block's threads cover this many rows.
__host__ __device__ constexpr int run_for(int rows, int run = 1) {
  return rows * TILE_X <= run * THREADS ? run : run_for(rows, 2 * run);
}

// A thread's run of neighbours in one of the ROWS staged rows from FIRST on.
template <int FIRST, int ROWS> struct Run {
  static constexpr int N = run_for(ROWS), PART = smaller(N, PACK);
  static constexpr int ABREAST = PACK / PART;  // threads whose runs start in the same pack

  const Sum* from;
  Sum* to;
  bool outside;

  // `top` is the image's row at staged row 0.
  INLINE Run(Side& side, const Frame& frame, int top) {
    const u32 run = min(threadIdx.x, ROWS * TILE_X / N - 1), group = run / ABREAST;
    const int y = FIRST + group % ROWS, x = (group / ROWS * ABREAST + run % ABREAST) * N;
    from = &side.staged[y][x];
    to = &side.columns[0][x][y];
    outside = MODE == CONSTANT && u32(top + y) >= u32(frame.in_rows);
  }

  INLINE void filter(const Weights& weights) const {
    Sum window[round_up(SKIP + N + KX - 1, PART)], sums[ROW_LINES][N];
    load_packs<PART>(from, window);
#pragma unroll
    for (int line = 0; line < ROW_LINES; ++line) correlate(weights.x[line], window + SKIP, sums[line]);
#pragma unroll
    for (int line = 0; line < ROW_LINES; ++line) {
#pragma unroll
      for (int i = 0; i < N; ++i)
        to[(line * TILE_X + i) * COLUMN] = outside ? weights.cval_y : sums[line][i];
    }
  }

  INLINE void change_sides(int bytes) { from = moved(from, bytes), to = moved(to, bytes); }
};

// A thread's V pixels of a column.
struct Column {
  const Sum* from;
  Sum sums[BRANCHES][KZ][V] = {};

  // Filters the column in one plane, and moves the partial sums on by it.
  INLINE void advance(const Weights& weights, bool outside) {
    Sum lines[BRANCHES][V];
#pragma unroll
    for (int b = 0; b < BRANCHES; ++b) {
      Sum window[round_up(V + KY - 1, COLUMN_PACK)];
      load_packs<COLUMN_PACK>(from + (ROW_OF[b] - '0') * TILE_X * COLUMN, window);
      correlate(weights.branches[b].y, window, lines[b]);
    }
#pragma unroll
    for (int b = 0; b < BRANCHES; ++b) {
#pragma unroll
      for (int z = KZ - 1; z >= 0; --z) {
#pragma unroll
        for (int v = 0; v < V; ++v)
          sums[b][z][v] = multiply_add(weights.branches[b].z[z], outside ? weights.cval_z : lines[b][v],
                                       z ? sums[b][z - 1][v] : Sum(0));
      }
    }
  }

  // Blends the sums that the last advance has completed.
  INLINE Sum result(int v, const Weights& weights) const {
    Sum total = sums[0][KZ - 1][v];
#pragma unroll
    for (int b = 0; b < BRANCHES && BRANCHES > 1; ++b) {
      const Branch& branch = weights.branches[b];
      const Sum own = multiply_add(sums[b][KZ - 1][v], branch.scale, branch.offset);
      total = b ? pointwise(BLEND, own, branch.a, branch.b, total) : own;
    }
    return total;
  }
};

// Runs the block's tile, whose corner is at (top, left) of the output. AT_EDGE says whether some of
// its packs need folding.
template <bool AT_EDGE>
INLINE void march(const In* __restrict__ in, Out* __restrict__ out, const Other* __restrict__ other,
                  Finisher& finish, const Constants& constants, const Frame& frame,
                  const Weights& weights, int top, int left) {
  extern __shared__ __align__(16) u8 memory[];
  Side* const sides = reinterpret_cast<Side*>(memory);
  static_assert(2 * sizeof(Side) == SHARED_BYTES, "the host lays shared memory out alike");

  const u32 layer = blockIdx.x / frame.strips / frame.tiers, stack = layer / frame.bands;
  const int front = layer % frame.bands * frame.band_planes, first = frame.first_plane + front;
  const i64 outer = stack / frame.between, inner = stack % frame.between;
  const u32 in_area = frame.in_rows * frame.in_width, out_area = frame.out_rows * frame.out_width;
  const u32 in_step = in_area * frame.between, out_step = out_area * frame.between;
  in += outer * frame.in_depth * in_step + inner * in_area;
  const auto plane = [&](int z) {
    return moved(in, u64(u32(near_index(z, frame.in_depth, MODE))) * u32(in_step * sizeof(In)));
  };

  Reader reader(sides[0], frame, frame.first_row + top, frame.first_column + left - SKIP);
  Run<0, TILE_Y> run(sides[1], frame, frame.first_row + top);
  Run<TILE_Y, KY - 1> rest(sides[1], frame, frame.first_row + top);
  Column column{&sides[0].columns[0][threadIdx.x % TILE_X][threadIdx.x / TILE_X * V]};

  // The loop counts the plane that it stages, and the columns are two planes behind. What they find
  // in shared memory at first has left the partial sums before a result is due.
  constexpr int RUN_UP = KZ + 1;
  const int due = first + RUN_UP, end = due + min(frame.band_planes, frame.out_depth - front);
  const int x = left + threadIdx.x % TILE_X, y = top + threadIdx.x / TILE_X * V;
  const int height = x < frame.out_width ? frame.out_rows - y : 0;
  Out* to = out + (outer * frame.out_depth + front - RUN_UP) * out_step + inner * out_area;
  to += y * frame.out_width + x;
  const auto finish_plane = [&](int z) {
    column.advance(weights, MODE == CONSTANT && u32(z - 2) >= u32(frame.in_depth));
#pragma unroll
    for (int v = 0; v < V; ++v) {
      const bool wanted = z >= due && (RAGGED ? v : 0) < height;
      Out* const pixel = to + v * frame.out_width;
      const Real with = wanted ? other_at(other, pixel - out) : 0;
      const Out result = finish(column.result(v, weights), constants, with, wanted);
      if (wanted) *pixel = result;
    }
  };
  // With several branches, half of the warps take the two parts of a step in the other order. One
  // warp then multiplies while another waits for memory.
  const bool columns_first = BRANCHES == 1 || threadIdx.x >= THREADS / 2;

  reader.fetch(plane(first));
#pragma unroll 1
  for (int z = first, across = sizeof(Side); z < end; ++z, across = -across) {
    if (columns_first) finish_plane(z);
    run.filter(weights);
    rest.filter(weights);
    reader.share<AT_EDGE>(weights.cval_x);
    reader.fetch(plane(z + 1));
    if (!columns_first) finish_plane(z);

    to += out_step;
    reader.change_sides(across), column.from = moved(column.from, across);
    run.change_sides(-across), rest.change_sides(-across);
    __syncthreads();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
NAME(ARRAYS, const Frame frame, const Weights weights) {
  const int left = blockIdx.x % frame.strips * TILE_X;
  const int top = blockIdx.x / frame.strips % frame.tiers * TILE_Y;
  const int staged = frame.first_column + left - SKIP;
  constexpr bool FOLDS = MODE == CONSTANT || (LOAD > 1 && MODE != WRAP);
  Finisher finish;
  if (FOLDS && (staged < 0 || staged + WIDTH > frame.in_width))
    march<true>(in, out, other, finish, constants, frame, weights, top, left);
  else
    march<false>(in, out, other, finish, constants, frame, weights, top, left);
  finish.report(tally);
}
