// Adds the pixels of a label image to a hash table with a row for each label of each group.
//
//   TASK_GEOMETRY  finds each label its row, and adds up its size and position
//   TASK_VALUES    adds up one channel of intensities, of the type Other, in a table with the same rows
//
// A thread walks down one column of the image, and writes to the table only when the label changes.

struct Geometry { i64 label, pixels, first, position_sums[3], starts[3], stops[3]; };
// The sums are of the differences from `reference`, which is the first value that arrives.
struct Values { f64 count, least, greatest, sum, squares, reference; };
struct Shape { i64 groups, depth, height, width, slots; };

constexpr int MOST_PROBES = 64, AT_ONCE = 8;

// The row of a label, which takes a free one if it has none. It is -1 in a crowded table.
INLINE i64 slot_of(Geometry* rows, i64 slots, i64 label) {
  constexpr u64 GOLDEN = 0x9E3779B97F4A7C15ull;
  const u64 mixed = u64(label) * GOLDEN;  // The second round lets the label's highest bits count.
  const u64 hash = (mixed ^ mixed >> 32) * GOLDEN >> 32;
  for (int probe = 0; probe < MOST_PROBES; ++probe) {
    const i64 at = (hash + probe) & (slots - 1);
    i64 held = __ldcg(&rows[at].label);
    if (held == 0) held = atomicCAS(reinterpret_cast<u64*>(&rows[at].label), 0, label);
    if (held == 0 || held == label) return at;
  }
  return -1;
}

// Calls `add(y)` for each labelled pixel of the thread's column, and `flush(label)` after the last
// pixel that was added for that label.
struct Column {
  i64 group, first;  // `first` is the flat index that the column has in row 0
  int z, top, x;

  INLINE Column(const Shape& s) {
    const i64 thread = i64(blockIdx.x) * THREADS + threadIdx.x, parts = (s.height + ROWS - 1) / ROWS;
    const i64 part = thread / s.width, plane = part / parts;
    x = thread - part * s.width, top = (part - plane * parts) * ROWS;
    group = plane / s.depth, z = plane - group * s.depth, first = plane * s.height * s.width + x;
  }

  template <class Add, class Flush> INLINE void walk(const In* labels, const Shape& s, Add add, Flush flush) const {
    const int bottom = min(i64(top + ROWS), s.height);
    In current = 0;
    for (int y = top; y < bottom; y += AT_ONCE) {
      In own[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) own[i] = y + i < bottom ? labels[first + (y + i) * s.width] : 0;
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        if (own[i] == 0) continue;
        if (own[i] != current && current != 0) flush(current);
        current = own[i];
        add(y + i);
      }
    }
    if (current != 0) flush(current);
  }
};

#ifdef TASK_GEOMETRY
INLINE void add_to(i64& total, i64 value) { atomicAdd(reinterpret_cast<u64*>(&total), u64(value)); }

// Returns whether the table had room.
__device__ __noinline__ bool add_run(Geometry* rows, i64 slots, i64 label, i64 first, int z, int x, int top,
                                     int bottom, int count, i64 y_sum) {
  const i64 slot = slot_of(rows, slots, label);
  if (slot < 0) return false;
  Geometry& row = rows[slot];
  add_to(row.pixels, count);
  const i64 sums[3] = {i64(z) * count, y_sum, i64(x) * count}, starts[3] = {z, top, x};
  const i64 stops[3] = {z + 1, bottom, x + 1};
  // Few runs change an extreme, and looking costs less than an atomic does.
  if (first < row.first) atomicMin(&row.first, first);
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) {
    add_to(row.position_sums[axis], sums[axis]);
    if (starts[axis] < row.starts[axis]) atomicMin(row.starts + axis, starts[axis]);
    if (stops[axis] > row.stops[axis]) atomicMax(row.stops + axis, stops[axis]);
  }
  return true;
}

extern "C" __global__ void NAME(const In* __restrict__ labels, Geometry* table, int* is_crowded, const Shape s) {
  const Column column(s);
  if (column.group >= s.groups || __ldcg(is_crowded)) return;
  int top = 0, bottom = 0, count = 0;
  i64 y_sum = 0;
  auto add = [&](int y) { top = count++ ? top : y, bottom = y + 1, y_sum += y; };
  auto flush = [&](In label) {
    const i64 first = column.first + top * s.width;
    if (!add_run(table + column.group * s.slots, s.slots, label, first, column.z, column.x, top, bottom, count, y_sum))
      *is_crowded = 1;
    count = 0, y_sum = 0;
  };
  column.walk(labels, s, add, flush);
}
#endif

#ifdef TASK_VALUES
// Stores `value` if it is better than the one that is there. Returns what is there afterwards.
template <class IsBetter> INLINE f64 improve(f64& place, f64 value, IsBetter is_better) {
  u64 held = __double_as_longlong(__ldcg(&place));
  while (is_better(value, __longlong_as_double(held))) {
    const u64 expected = held;
    held = atomicCAS(reinterpret_cast<u64*>(&place), expected, __double_as_longlong(value));
    if (held == expected) return value;
  }
  return __longlong_as_double(held);
}

__device__ __noinline__ void add_run(Values& row, const Values own) {
  improve(row.least, own.least, [](f64 value, f64 held) { return value < held; });
  improve(row.greatest, own.greatest, [](f64 value, f64 held) { return value > held; });
  const f64 shift = own.reference - improve(row.reference, own.reference, [](f64, f64 held) { return held != held; });
  const f64 sum = own.sum + own.count * shift;
  atomicAdd(&row.count, own.count);
  atomicAdd(&row.sum, sum);
  atomicAdd(&row.squares, own.squares + shift * (own.sum + sum));
}

extern "C" __global__ void NAME(const In* __restrict__ labels, const Other* __restrict__ values, Geometry* geometry,
                                Values* table, const Shape s) {
  const Column column(s);
  if (column.group >= s.groups) return;
  Values own{};
  auto add = [&](int y) {
    const f64 value = to_float<f64>(values[column.first + y * s.width]);
    if (value != value) return;
    if (own.count == 0) own = {0, value, value, 0, 0, isfinite(value) ? value : 0};
    const f64 difference = value - own.reference;
    own.count += 1, own.least = min(own.least, value), own.greatest = max(own.greatest, value);
    own.sum += difference, own.squares += difference * difference;
  };
  auto flush = [&](In label) {
    const i64 start = column.group * s.slots;
    if (own.count) add_run(table[start + slot_of(geometry + start, s.slots, label)], own);
    own.count = 0;
  };
  column.walk(labels, s, add, flush);
}
#endif
