// What the ridge filters and the local thresholds share: two ways to lay out a separable window.
//
// In both, a thread computes V adjacent results along an axis, so each value that it loads serves
// several. A column kernel filters along one strided axis. A plane kernel filters along the last
// two axes, on a tile of V rows and up to THREADS columns. Its threads first take a column each and
// leave the results in shared memory, and then take V pixels of a row each. A window of more than
// RUN columns is added up in several such rounds.

constexpr int V = 8;

// A window along one axis. Result i reads `taps` inputs from `first + i` on, and is pixel
// `origin + i` of the whole image. Groups of results start at the image's multiples of V, so the
// code that computes a pixel does not depend on how the image is tiled.
struct Line { i64 length, first, out, taps, mode, origin; };

INLINE bool has_result(const Line& line, i64 index) { return index >= 0 && index < line.out; }

// The input under a tap, or -1 for the constant.
INLINE i64 input_index(const Line& line, i64 index) {
  return source_index(index, line.length, Mode(line.mode));
}

// The results of a thread in a column kernel. The input is (images, length, inner).
struct Column {
  i64 image, top, across;  // `top` is its first result along the line

  INLINE Column(const Line& line, i64 inner) {
    const int lead = line.origin % V;
    const u32 groups = (line.out + lead + V - 1) / V, strips = (inner + THREADS - 1) / THREADS;
    top = i64(blockIdx.x % groups) * V - lead;
    across = i64(blockIdx.x / groups % strips) * THREADS + threadIdx.x;
    image = blockIdx.x / groups / strips;
  }
};

// The results of a block in a plane kernel, and those that a thread takes along a row.
struct Tile {
  i64 plane, top, left;
  int width, row, column;

  // `strip` is the width of a whole tile, and a multiple of V.
  INLINE Tile(const Line& y, const Line& x, u32 strip) {
    const int lead_y = y.origin % V, lead_x = x.origin % V;
    const u32 bands = (y.out + lead_y + V - 1) / V, strips = (x.out + lead_x + strip - 1) / strip;
    left = i64(blockIdx.x % strips) * strip - lead_x;
    top = i64(blockIdx.x / strips % bands) * V - lead_y;
    plane = blockIdx.x / strips / bands;
    width = min(i64(strip), x.out - left);
    // Adjacent threads take different rows, which lie in different banks of shared memory.
    row = threadIdx.x % V;
    column = threadIdx.x - row;
  }

  // Whether the thread's own column has results.
  INLINE bool has_column() const { return threadIdx.x < width && left + threadIdx.x >= 0; }
};
