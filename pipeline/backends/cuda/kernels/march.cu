// Correlation over planes of contiguous rows: a KZ x KY x KX mask, or two lines in one pass.
//
// A block marches down a strip of a plane. It fetches rows a batch ahead, converts them once into
// shared memory, and each thread reads the window of its V outputs from there. The vertical window
// never exists: a thread keeps KY partial sums for each output, and every new row moves each of
// them one tap on, so that the multiply-add is also the shift. With KX = 1 no thread needs
// another's values, and rows stay in registers. With KZ > 1 a batch is one row from each of the
// window's planes.
//
//   KZ, KY, KX         the window
//   BEFORE_X           how many of its columns lie left of the pixel
//   PITCH              values in a pixel (3 for interleaved RGB)
//   FUSED              the weights are KX for the row and then KY for the column, not a mask
//   WINDOW_TAPS        for a mask, a string with '1' for each tap that is used
//   MODE_X, MODE       the edge mode along a row, and along the other axes
//   V, ROWS            outputs for each thread in a row, and rows in a batch
//   LOAD, STORE        elements in one global access; above 1, every row is aligned to it

constexpr int LEFT = BEFORE_X * PITCH;
constexpr int RIGHT = (KX - 1 - BEFORE_X) * PITCH;
constexpr int STRIP = THREADS * V;
constexpr int DESCENT = KZ > 1 ? 1 : ROWS;  // rows by which a batch moves down
constexpr int LOADS = V / LOAD;
constexpr int HALO_LOADS = (LEFT + RIGHT + THREADS - 1) / THREADS;

// A row in shared memory is [padding, left halo][strip][right halo], with the strip aligned.
constexpr int SHARED_PACK = smaller(V, 16 / sizeof(Sum));
constexpr int LEAD = round_up(LEFT, SHARED_PACK);
constexpr int WINDOW = round_up(LEAD + V + RIGHT, SHARED_PACK);
constexpr int SHARED_ROW = STRIP - V + WINDOW;

// Widths and columns count values, not pixels.
// The planes are (any, depth, between), with the window's KZ along the depth.
struct Frame {
  i64 in_depth, out_depth, first_plane, between;
  i64 in_rows, out_rows, first_row;  // `first_row` is where output row 0 has its first tap
  i64 in_width, out_width, first_column;  // `first_column` is the input under output column 0
  i64 strips, bands, band_rows;
};

struct Weights { Sum of[FUSED ? KX + KY : KZ * KY * KX]; };

struct Batch {
  Pack<In, LOAD> body[ROWS][LOADS];
  Pack<In, 1> halo[ROWS][HALO_LOADS + 1];
};

// The columns that one thread fetches from each row.
struct Reader {
  const In* planes[KZ];
  bool beyond[KZ];  // whether a plane is outside the image, and so reads as cval
  i64 strip;
  int body[LOADS];  // from the strip's start; a thread past its end reads column 0, to no effect
  i64 halo[HALO_LOADS + 1];  // from the row's start; -1 for the constant
  int halo_slot[HALO_LOADS + 1];  // in the shared row; -1 for none
  int width;

  INLINE Reader(const In* in, const Frame& frame, u32 plane, i64 left, int width)
      : strip(frame.first_column + left), width(width) {
#pragma unroll
    for (int z = 0; z < KZ; ++z) {
      i64 source = plane;
      beyond[z] = false;
      if constexpr (KZ > 1) {
        const u32 between = frame.between, depth = frame.out_depth, layer = plane / between;
        const i64 index = source_index(frame.first_plane + layer % depth + z, frame.in_depth, MODE);
        beyond[z] = MODE == CONSTANT && index < 0;
        source = (layer / depth * frame.in_depth + max(index, i64(0))) * between + plane % between;
      }
      planes[z] = in + source * frame.in_rows * frame.in_width;
    }
#pragma unroll
    for (int i = 0; i < LOADS; ++i) body[i] = interleaved(i, LOAD) < width ? interleaved(i, LOAD) : 0;
#pragma unroll
    for (int i = 0; i < HALO_LOADS; ++i) {
      const int h = interleaved(i, 1);
      const int column = h < LEFT ? h - LEFT : h - LEFT + width;
      const bool used = h < LEFT + RIGHT;
      const i64 shifted = strip + (used ? column : 0) + LEFT;  // never negative
      const i64 pixel = source_index(shifted / PITCH - BEFORE_X, frame.in_width / PITCH, MODE_X);
      halo[i] = pixel < 0 ? -1 : pixel * PITCH + shifted % PITCH;
      halo_slot[i] = used ? LEAD + column : -1;
    }
  }

  INLINE void fetch_row(Batch& batch, int r, const In* row) const {
#pragma unroll
    for (int i = 0; i < LOADS; ++i) batch.body[r][i].load(row + strip + body[i]);
#pragma unroll
    for (int i = 0; i < HALO_LOADS; ++i)
      batch.halo[r][i].load(row + (MODE_X == CONSTANT && halo[i] < 0 ? 0 : halo[i]));
  }

  INLINE void fetch(Batch& batch, const Frame& frame, int y) const {
    const int rows = frame.in_rows;
    if constexpr (KZ > 1) {
      const i64 row = max(source_index(y, rows, MODE), 0) * frame.in_width;
#pragma unroll
      for (int z = 0; z < KZ; ++z) fetch_row(batch, z, planes[z] + row);
    } else if (y >= 0 && y + ROWS <= rows) {
      const In* row = planes[0] + y * frame.in_width;
#pragma unroll
      for (int r = 0; r < ROWS; ++r) fetch_row(batch, r, row + r * frame.in_width);
    } else {
      int sources[ROWS];
#pragma unroll
      for (int r = 0; r < ROWS; ++r) sources[r] = max(source_index(y + r, rows, MODE), 0);
#pragma unroll
      for (int r = 0; r < ROWS; ++r) fetch_row(batch, r, planes[0] + sources[r] * frame.in_width);
    }
  }

  INLINE void share(const Batch& batch, int r, Sum* row, Sum cval) const {
    constexpr int PACK = smaller(LOAD, SHARED_PACK);
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      Sum values[LOAD];
      batch.body[r][i].unpack(values);
      if (interleaved(i, LOAD) < width) {
#pragma unroll
        for (int j = 0; j < LOAD; j += PACK)
          Pack<Sum, PACK>::store(row + LEAD + interleaved(i, LOAD) + j, values + j);
      }
    }
#pragma unroll
    for (int i = 0; i < HALO_LOADS; ++i) {
      Sum value;
      batch.halo[r][i].unpack(&value);
      if (halo_slot[i] >= 0) row[halo_slot[i]] = MODE_X == CONSTANT && halo[i] < 0 ? cval : value;
    }
  }
};

// Add a row of plane z to the partial sums. The first plane moves them on, and after the last,
// sums[KY - 1] is a finished output row.
INLINE void advance(Sum (&sums)[KY][V], Sum (&window)[WINDOW], const Weights& weights, int z,
                    bool outside, Sum cval) {
  const Sum* taps = window + LEAD - LEFT;
  if constexpr (FUSED) {
    Sum line[V] = {};
#pragma unroll
    for (int x = 0; x < KX; ++x) {
#pragma unroll
      for (int v = 0; v < V; ++v) line[v] = multiply_add(weights.of[x], taps[v + x * PITCH], line[v]);
    }
#pragma unroll
    for (int y = KY - 1; y >= 0; --y) {
#pragma unroll
      for (int v = 0; v < V; ++v)
        sums[y][v] = multiply_add(weights.of[KX + y], outside ? cval : line[v],
                                  y ? sums[y - 1][v] : Sum(0));
    }
  } else {
    if (outside) {
#pragma unroll
      for (int i = 0; i < WINDOW; ++i) window[i] = cval;
    }
#pragma unroll
    for (int y = KY - 1; y >= 0; --y) {
#pragma unroll
      for (int v = 0; v < V && z == 0; ++v) sums[y][v] = y ? sums[y - 1][v] : Sum(0);
#pragma unroll
      for (int x = 0; x < KX; ++x) {
        const int tap = (z * KY + y) * KX + x;
        if (WINDOW_TAPS[tap] != '1') continue;
#pragma unroll
        for (int v = 0; v < V; ++v)
          sums[y][v] = multiply_add(weights.of[tap], taps[v + x * PITCH], sums[y][v]);
      }
    }
  }
}

// The column of a thread's i-th store.
INLINE int out_column(int i) { return KX > 1 ? threadIdx.x * V + i * STORE : interleaved(i, STORE); }

typedef Pack<Other, STORE> OtherRow[V / STORE];

INLINE void write_row(Out* row, const Sum (&sums)[V], const OtherRow& others, int width,
                      Finisher& finish, const Constants& constants) {
  Out results[V];
#pragma unroll
  for (int i = 0; i < V / STORE; ++i) {
    Real blended[STORE];
    others[i].unpack(blended);
#pragma unroll
    for (int j = 0; j < STORE; ++j)
      results[i * STORE + j] = finish(sums[i * STORE + j], constants, blended[j], out_column(i) < width);
  }
  if constexpr (KX > 1 && STORE == 1 && V > 1 && sizeof(Out) >= 4) {
    // Each warp trades its values through shared memory, so that its stores are contiguous. For
    // narrower types that costs more than it saves.
    __shared__ __align__(16) Out staged[STRIP];
    constexpr int PACK = smaller(V, 16 / sizeof(Out));
    __syncwarp();
#pragma unroll
    for (int v = 0; v < V; v += PACK) Pack<Out, PACK>::store(staged + threadIdx.x * V + v, results + v);
    __syncwarp();
#pragma unroll
    for (int v = 0; v < V; ++v) {
      const int column = (threadIdx.x / 32 * V + v) * 32 + threadIdx.x % 32;
      if (column < width) row[column] = staged[column];
    }
  } else {
#pragma unroll
    for (int i = 0; i < V / STORE; ++i)
      if (out_column(i) < width) Pack<Out, STORE>::store(row + out_column(i), results + i * STORE);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
NAME(ARRAYS, const Frame frame, const Weights weights, const Sum cval) {
  static_assert(KZ == 1 || ROWS == KZ, "a batch is a row of each plane");
  static_assert(KX > 1 || LOAD == STORE, "in registers, a thread writes the columns that it read");
  // Double buffering, so that each batch needs only one barrier.
  __shared__ __align__(16) Sum shared[KX > 1 ? 2 : 1][ROWS][KX > 1 ? SHARED_ROW : 1];

  const u32 strips = frame.strips, bands = frame.bands;
  const i64 left = i64(blockIdx.x % strips) * STRIP;
  const int top = blockIdx.x / strips % bands * frame.band_rows;
  const i64 plane = blockIdx.x / strips / bands;
  const int width = min(i64(STRIP), frame.out_width - left);
  const int steps = min(frame.band_rows, frame.out_rows - top) + KY - 1;
  const int first_row = frame.first_row + top;

  const Reader reader(in, frame, plane, left, width);
  const auto width_at = [&](int step) { return step >= KY - 1 && step < steps ? width : 0; };
  i64 out_row = (plane * frame.out_rows + top - (KY - 1)) * frame.out_width + left;
  Finisher finish;
  Sum sums[KY][V] = {};
  Batch next;
  reader.fetch(next, frame, first_row);

#pragma unroll 1
  for (int step = 0, side = 0; step < steps; step += DESCENT, side ^= 1) {
    const Batch batch = next;
    if constexpr (KX > 1) {
#pragma unroll
      for (int r = 0; r < ROWS; ++r) reader.share(batch, r, shared[side][r], cval);
    }
    OtherRow others[DESCENT] = {};
#pragma unroll
    for (int r = 0; r < DESCENT * BLENDS; ++r) {
#pragma unroll
      for (int i = 0; i < V / STORE; ++i)
        if (out_column(i) < width_at(step + r))
          others[r][i].load(other + out_row + r * frame.out_width + out_column(i));
    }
    if (step + DESCENT < steps) reader.fetch(next, frame, first_row + step + DESCENT);
    if constexpr (KX > 1) __syncthreads();

#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      Sum window[WINDOW];
      if constexpr (KX > 1) {
        load_packs<SHARED_PACK>(shared[side][r] + threadIdx.x * V, window);
      } else {
#pragma unroll
        for (int i = 0; i < LOADS; ++i) batch.body[r][i].unpack(window + i * LOAD);
      }
      const int z = KZ > 1 ? r : 0, down = r - z;
      const bool outside = MODE == CONSTANT && u32(first_row + step + down) >= u32(frame.in_rows);
      advance(sums, window, weights, z, outside || reader.beyond[z], cval);
      if (z < KZ - 1) continue;
      write_row(out + out_row, sums[KY - 1], others[down], width_at(step + down), finish, constants);
      out_row += frame.out_width;
    }
  }
  finish.report(tally);
}
