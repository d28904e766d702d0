// A tile of the result and the box of the input that is held for it, in any number of dimensions.
//
//   DIMS         axes, after unfiltered neighbours are merged
//   TILE_SHAPE   the tile's length along each, as a list
//   HELD_SHAPE   the same for what is held: the tile, and what its windows reach
//   PITCH        values in a pixel (3 for interleaved RGB). Along the last axis, those lengths count values.
//   MODE         the edge mode
//   Offset       an integer type that can index the input

__host__ __device__ constexpr int tile_length(int d) {
  constexpr int lengths[] = {TILE_SHAPE};
  return lengths[d];
}

__host__ __device__ constexpr int held_length(int d) {
  constexpr int lengths[] = {HELD_SHAPE};
  return lengths[d];
}

__host__ __device__ constexpr int held_stride(int d) {
  int stride = 1;
  while (++d < DIMS) stride *= held_length(d);
  return stride;
}

constexpr int HELD = held_stride(-1);

// An axis as a type, so that the functions above are evaluated by the compiler.
template <int D> struct AxisOf {
  static constexpr int index = D, tile = tile_length(D), held = held_length(D), stride = held_stride(D);
  static constexpr int pitch = D == DIMS - 1 ? PITCH : 1;
};

// Calls visit(AxisOf<d>()) from the last axis to the first.
template <int D = DIMS - 1, class Visit> INLINE void each_axis(Visit visit) {
  visit(AxisOf<D>());
  if constexpr (D > 0) each_axis<D - 1>(visit);
}

// `length` and `first`, where out[0] has its first tap, count pixels. `out` counts values.
struct Axis { i64 length, first, out, in_stride, out_stride, tiles; };
struct Frame {
  Axis of[DIMS];
  i64 tiles;
};

// Where a tile starts in the result.
struct Corner {
  i64 at[DIMS];

  INLINE Corner(const Frame& frame, u32 tile) {
    each_axis([&](auto a) {
      const u32 tiles = frame.of[a.index].tiles;
      at[a.index] = i64(a.index ? tile % tiles : tile) * a.tile;
      tile /= tiles;
    });
  }
};

// What an axis adds to the input's index, for the first tap of out[position]; -1 for the constant.
template <class A> INLINE Offset source_along(const Frame& frame, A, i64 position) {
  const Axis& axis = frame.of[A::index];
  const i64 pixel = source_index(axis.first + position / A::pitch, axis.length, MODE);
  return pixel < 0 ? -1 : (pixel * A::pitch + position % A::pitch) * axis.in_stride;
}
