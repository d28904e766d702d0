// One pixel's window, in any number of dimensions, with nothing about it compiled in.
//
//   DIMS       axes, after unfiltered neighbours are merged

struct Axis { i64 length, first, out, taps; };  // `first` is where out[0] has its first tap
struct Axes { Axis of[DIMS]; };

// Tap k lies at positions[k] in the window, which is offsets[k] elements from the window's corner.
#define TAP_TABLES \
  const i32* __restrict__ positions, const i64* __restrict__ offsets, const int count, const Mode mode

struct Taps {
  const i32* positions;
  const i64* offsets;
  int count;
  Mode mode;
};

struct Window {
  const Axes& axes;
  const Taps& taps;
  i64 corner[DIMS];
  i64 offset = 0;  // the flat index of the corner
  bool inside = true;  // whether the window's whole box is within the array

  // The window of the output at flat index `at`.
  INLINE Window(const Axes& axes, const Taps& taps, i64 at) : axes(axes), taps(taps) {
    i64 stride = 1;
#pragma unroll
    for (int d = DIMS - 1; d >= 0; --d) {
      const Axis axis = axes.of[d];
      const i64 above = d ? at / axis.out : 0;
      corner[d] = at - above * axis.out + axis.first;
      at = above;
      inside &= corner[d] >= 0 && corner[d] + axis.taps <= axis.length;
      offset += corner[d] * stride;
      stride *= axis.length;
    }
  }

  // The flat index that tap k reads; -1 for the constant.
  INLINE i64 source(int k) const {
    i64 flat = 0;
    bool outside = false;
#pragma unroll
    for (int d = 0; d < DIMS; ++d) {
      const i64 length = axes.of[d].length;
      const i64 index = source_index(corner[d] + taps.positions[i64(k) * DIMS + d], length, taps.mode);
      outside |= index < 0;
      flat = flat * length + index;
    }
    return outside ? -1 : flat;
  }

  template <class Visit> INLINE void each_at_edge(Visit visit) const {
#pragma unroll 1
    for (int k = 0; k < taps.count; ++k) visit(k, source(k));
  }

  // visit(k, value) for each tap in order, with `convert` applied to what is read.
  template <class From, class T, class Convert, class Visit>
  INLINE void each(const From* __restrict__ in, T cval, Convert convert, Visit visit) const {
    if (inside) {
      const From* base = in + offset;
#pragma unroll 8
      for (int k = 0; k < taps.count; ++k) visit(k, convert(base[taps.offsets[k]]));
    } else {
      each_at_edge([&](int k, i64 from) { visit(k, from < 0 ? cval : convert(in[from])); });
    }
  }
};
