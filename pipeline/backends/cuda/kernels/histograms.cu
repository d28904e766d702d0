// Histograms and moments of the pixels that are neither NaN nor nodata. queries.py defines them.
//
//   TASK_KEYS, TASK_DISTANCES, TASK_INTERVALS   one of these adds that query's counts to `tally`
//   TASK_MOMENTS                                or each block writes its Moments to `out`
//   Other      the type that the pixels are taken as: In, or an integer type if In is a float
//   PACKS      the wide loads that a thread makes in each chunk; a block takes whole chunks

constexpr int N = 16 / sizeof(In);  // pixels in a pack
constexpr u32 CHUNK = THREADS * PACKS;

// The input has any strides. Its rows lie along axis 0, and each is cut into `in_row` packs.
struct View { i64 packs, in_row, axes, length[MOST_AXES], stride[MOST_AXES]; };
struct Nodata { u64 exists, key; };

template <bool WIDE> struct Unsigned { typedef u32 type; };
template <> struct Unsigned<true> { typedef u64 type; };
template <class T> using Key = typename Unsigned<sizeof(T) == 8>::type;
template <class T> constexpr Key<T> SIGN = Key<T>(1) << (8 * sizeof(T) - 1);
template <class T> constexpr Key<T> INFINITE = Key<T>(
    sizeof(T) == 2 ? 0x7c00ull : sizeof(T) == 4 ? 0x7f800000ull : 0x7ff0000000000000ull);

// Floats are compared by their keys, since a comparison of floats would flush subnormal values.
template <class T> INLINE Key<T> key_of(T x) {
  if constexpr (is_float<T>) {
    Key<T> bits;
    if constexpr (same<T, f16>) bits = x.bits;
    if constexpr (same<T, f32>) bits = __float_as_uint(x);
    if constexpr (same<T, f64>) bits = __double_as_longlong(x);
    return bits & SIGN<T> ? SIGN<T> - (bits ^ SIGN<T>) : SIGN<T> + bits;
  } else {
    return Key<T>(x) + (Limits<T>::is_signed ? SIGN<T> : 0);
  }
}

template <class T> INLINE bool is_valid(T x, const Nodata& nodata) {
  const Key<T> key = key_of(x);
  if (is_float<T> && (key < SIGN<T> - INFINITE<T> || key > SIGN<T> + INFINITE<T>)) return false;
  return !nodata.exists || key != Key<T>(nodata.key);
}

template <class To, class From> INLINE To taken_as(From x) {
  if constexpr (same<To, From>) return x;
  else if constexpr (same<From, f16>) return to_integer<To>(to_float<f32>(x));
  else return to_integer<To>(x);
}

// Loads a pack, and returns a bit for each of its pixels that lies in the view.
INLINE u32 load(const In* __restrict__ in, const View& view, u32 at, Pack<In, N>& pack) {
  if (at >= u32(view.packs)) return 0;
  if (view.axes > 1) {
    u32 row = at / u32(view.in_row);
    at -= row * u32(view.in_row);
    int axis = 1;
#pragma unroll 1
    for (; axis + 1 < view.axes; ++axis) {
      in += row % u32(view.length[axis]) * view.stride[axis];
      row /= u32(view.length[axis]);
    }
    in += row * view.stride[axis];
  }
  const bool is_dense = view.stride[0] == 1;
  const int length = view.length[0];
  const int first = int(at * N) - (is_dense ? int(u64(in) % 16 / sizeof(In)) : 0);
  if (is_dense && first >= 0 && first + N <= length) {
    pack.load(in + first);
    return (1u << N) - 1;
  }
  In pixels[N] = {};
  u32 present = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (u32(first + i) < u32(length)) {
      pixels[i] = in[(first + i) * view.stride[0]];
      present |= 1u << i;
    }
  }
  memcpy(&pack.bits, pixels, sizeof(pixels));
  return present;
}

// Calls `take` with each valid value in this thread's share of the chunk that starts at `chunk`.
// A whole pack is first offered to `take_all`, which returns whether it has taken it.
template <class TakeAll, class Take>
INLINE void visit(const In* __restrict__ in, const View& view, const Nodata& nodata, u32 chunk,
                  TakeAll take_all, Take take) {
  Pack<In, N> next = {};
  u32 at = chunk + threadIdx.x, next_present = load(in, view, at, next);
#pragma unroll 1
  for (int left = PACKS - 1; left >= 0 && at < u32(view.packs); --left) {
    In pixels[N];
    next.copy_to(pixels);
    const u32 present = next_present;
    at += THREADS;
    if (left) next_present = load(in, view, at, next);  // it arrives while this pack is counted
    if (present == (1u << N) - 1 && take_all(pixels)) continue;
#pragma unroll
    for (int i = 0; i < N; ++i)
      if ((present >> i & 1) && is_valid(pixels[i], nodata)) take(taken_as<Other>(pixels[i]));
  }
}

#ifdef TASK_MOMENTS

struct Moments { i64 finite; u64 low, high; f64 centre, deviations, squares; i64 below, above; };

INLINE void recentre(Moments& each, f64 centre) {
  const f64 move = each.centre - centre, moved = each.deviations + each.finite * move;
  each.squares += move * (each.deviations + moved);
  each.deviations = moved;
}

INLINE Moments merged(Moments a, Moments b) {
  f64 centre = a.finite ? a.centre : b.centre;
  if (a.finite && b.finite) {
    centre += (b.centre - a.centre) * (f64(b.finite) / f64(a.finite + b.finite));
    recentre(a, centre), recentre(b, centre);
  }
  return {a.finite + b.finite, min(a.low, b.low), max(a.high, b.high), centre,
          a.deviations + b.deviations, a.squares + b.squares, a.below + b.below, a.above + b.above};
}

extern "C" __global__ void __launch_bounds__(THREADS)
NAME(ARRAYS, const View view, const Nodata nodata) {
  u32 finite = 0, below = 0, above = 0;
  Key<Other> low = ~Key<Other>(0), high = 0;
  f64 centre = 0, deviations = 0, squares = 0;  // a thread's centre is its first value
  for (u32 chunk = blockIdx.x * CHUNK; chunk < u32(view.packs); chunk += gridDim.x * CHUNK) {
    visit(in, view, nodata, chunk, [](const In*) { return false; }, [&](Other value) {
      const Key<Other> key = key_of(value);
      if (is_float<Other> && key == SIGN<Other> - INFINITE<Other>) {
        ++below;
      } else if (is_float<Other> && key == SIGN<Other> + INFINITE<Other>) {
        ++above;
      } else {
        const f64 x = to_float<f64>(value);
        if (finite++ == 0) centre = x;
        low = min(low, key), high = max(high, key);
        deviations += x - centre;
        squares += (x - centre) * (x - centre);
      }
    });
  }

  __shared__ Moments all[THREADS];
  all[threadIdx.x] = {finite, low, high, centre, deviations, squares, below, above};
  for (int half = THREADS / 2; half; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) all[threadIdx.x] = merged(all[threadIdx.x], all[threadIdx.x + half]);
  }
  if (threadIdx.x == 0) reinterpret_cast<Moments*>(out)[blockIdx.x] = all[0];
}

#else

// Each block has a direct-mapped cache of counters. The first bin to reach a slot claims it, and
// any other bin of that slot is counted in global memory.
constexpr int SLOT_BITS = 12, SLOTS = 1 << SLOT_BITS;
constexpr u32 FREE = ~0u;
constexpr u32 MANY_MISSES = PACKS * N / 8;  // by one thread in one chunk
__shared__ u32 tags[SLOTS], counters[SLOTS];

// The slot is about 1.032 times the bin. That keeps neighbours in separate banks, and also spreads
// out bins that are a power of two apart.
INLINE u32 slot_of(u32 bin) { return bin * 1082135u >> (32 - SLOT_BITS); }

// Narrow types are only asked for one window of keys, with a bin for every key.
constexpr bool IS_NARROW = sizeof(Other) <= 2;

// Counts a pack of a narrow type with no branches, if all its pixels are valid and have slots.
INLINE bool add_pack(const In* pixels, const Nodata& nodata) {
  u32 slots[N];
  bool are_cached = true;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const u32 bin = key_of(taken_as<Other>(pixels[i]));
    slots[i] = slot_of(bin);
    are_cached &= is_valid(pixels[i], nodata) & (static_cast<volatile u32*>(tags)[slots[i]] == bin);
  }
  if (!are_cached) return false;
#pragma unroll
  for (int i = 0; i < N; ++i) atomicAdd(counters + slots[i], 1u);
  return true;
}

struct Counter {
  u64* tally;
  u32 misses = 0, missed_bin = 0, missed = 0;  // a run of misses of one bin takes only one atomic

  // Only an amount other than one can overflow a counter, since a launch has fewer than 2**32 pixels.
  template <bool CAN_OVERFLOW = false> INLINE void add(u32 bin, u32 amount = 1) {
    const u32 slot = slot_of(bin);
    u32 tag = static_cast<volatile u32*>(tags)[slot];
    if (tag != bin) {
      if (tag == FREE) tag = atomicCAS(tags + slot, FREE, bin);
      if (tag != FREE && tag != bin) {
        if (bin != missed_bin) end_run();
        ++misses, missed_bin = bin, missed += amount;
        return;
      }
    }
    const u32 before = atomicAdd(counters + slot, amount);
    if (CAN_OVERFLOW && before + amount < before) atomicAdd(tally + bin, 1ull << 32);
  }

  INLINE void end_run() {
    if (missed) atomicAdd(tally + missed_bin, u64(missed));
    missed = 0;
  }

  INLINE void empty_cache(bool keeps_counts) {
    for (int slot = threadIdx.x; slot < SLOTS; slot += THREADS) {
      if (keeps_counts && counters[slot]) atomicAdd(tally + tags[slot], u64(counters[slot]));
      tags[slot] = FREE, counters[slot] = 0;
    }
    __syncthreads();
  }
};

// Calls `take` with a counter and each valid value, and adds all the counts to `tally`.
template <class Take>
INLINE void count(const In* __restrict__ in, const View& view, const Nodata& nodata, u64* tally, Take take) {
  Counter counter{tally};
  counter.empty_cache(false);
  for (u32 chunk = blockIdx.x * CHUNK; chunk < u32(view.packs); chunk += gridDim.x * CHUNK) {
    counter.misses = 0;
    const auto take_all = [&](const In* pixels) { return IS_NARROW && add_pack(pixels, nodata); };
    visit(in, view, nodata, chunk, take_all, [&](Other value) { take(counter, value); });
    counter.end_run();
    // After many misses the cache starts afresh, since the common values may have changed.
    const bool is_last = chunk + gridDim.x * CHUNK >= u32(view.packs);
    if (__syncthreads_or(is_last || counter.misses > MANY_MISSES)) counter.empty_cache(true);
  }
}

#endif
#ifdef TASK_KEYS

struct Windows { u64 count, shift, size, start[MOST_WINDOWS]; };

extern "C" __global__ void __launch_bounds__(THREADS)
NAME(ARRAYS, const View view, const Nodata nodata, const Windows windows) {
  count(in, view, nodata, tally, [&](Counter& counter, Other value) {
    const Key<Other> key = key_of(value);
    if constexpr (IS_NARROW) {
      counter.add(key);
    } else {
#pragma unroll 1
      for (int window = 0; window < int(windows.count); ++window) {
        // A key before the window wraps past its end.
        const Key<Other> place = (key - Key<Other>(windows.start[window])) >> int(windows.shift);
        if (place < u32(windows.size)) counter.add(window * u32(windows.size) + u32(place));
      }
    }
  });
}

#elif defined(TASK_DISTANCES)

static_assert(PACKS * N <= 1ull << (32 - FRACTION_BITS), "a run of misses must not overflow");

extern "C" __global__ void __launch_bounds__(THREADS)
NAME(ARRAYS, const View view, const Nodata nodata, const f64 origin, const u64 start, const int shift) {
  count(in, view, nodata, tally, [&](Counter& counter, Other value) {
    const u64 bits = __double_as_longlong(to_float<f64>(value) - origin);
    const u64 fine = (bits - start) >> (shift - FRACTION_BITS), cell = fine >> FRACTION_BITS;
    if (cell >= DIGITS) return;
    counter.add(2 * u32(cell));
    const u32 fraction = u32(fine) & ((1u << FRACTION_BITS) - 1);
    if (fraction) counter.add<true>(2 * u32(cell) + 1, fraction);
  });
}

#elif defined(TASK_INTERVALS)

extern "C" __global__ void __launch_bounds__(THREADS)
NAME(ARRAYS, const View view, const Nodata nodata, const f64* __restrict__ edges, const f64 scale, const int bins) {
  const f64 low = edges[0], high = edges[bins];
  count(in, view, nodata, tally, [&](Counter& counter, Other value) {
    const f64 x = to_float<f64>(value);
    if (!(low <= x && x <= high && isfinite(x))) return;
    int bin = max(min(__double2int_rz((x - low) * scale), bins - 1), 0);
    if (!(edges[bin] <= x && (x < edges[bin + 1] || bin == bins - 1))) {
      bin = 0;  // the guess was wrong, so bisect for the last bin that starts at or before x
      for (int end = bins; end - bin > 1;) {
        const int middle = bin + (end - bin) / 2;
        if (edges[middle] <= x) bin = middle;
        else end = middle;
      }
    }
    counter.add(bin);
  });
}

#endif
