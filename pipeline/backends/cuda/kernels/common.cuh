// What every kernel shares: conversions, edge modes, wide accesses and the last step of a pixel.
//
// The host puts these definitions before this file:
//   In, Out    the element types that are read and written
//   Real       the working float
//   Sum        the float in which taps are added: Real, or double
//   FINISH     a string, with a letter for each pointwise step that follows the kernel's own
//   Other      the element type of the array that one of those steps blends in
//   COUNT      whether clipped and NaN results are counted
//   THREADS    threads in a block
//   NAME       the kernel's name
//   SHARED_BYTES, the dynamic shared memory that every launch of it has
//
// CuPy always compiles with -ftz=true. Float arithmetic is therefore written in PTX, which keeps
// subnormal values at no cost and which the compiler cannot reorder.

typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;
struct f16 { u16 bits; };
typedef float f32;
typedef double f64;

#define INLINE __device__ __forceinline__

__host__ __device__ constexpr int smaller(int a, int b) { return a < b ? a : b; }
__host__ __device__ constexpr int round_up(int a, int step) { return (a + step - 1) / step * step; }
__host__ __device__ constexpr int odd_multiple(int a, int step) { return (round_up(a, step) / step | 1) * step; }

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_float = same<T, f16> || same<T, f32> || same<T, f64>;

INLINE f32 multiply_add(f32 a, f32 b, f32 c) {
  f32 result;
  asm("fma.rn.f32 %0, %1, %2, %3;" : "=f"(result) : "f"(a), "f"(b), "f"(c));
  return result;
}

INLINE f64 multiply_add(f64 a, f64 b, f64 c) { return __fma_rn(a, b, c); }

// Any number to a float type, rounding to nearest even.
template <class To, class From> INLINE To to_float(From x) {
  To y;
  if constexpr (same<To, From>) {
    y = x;
  } else if constexpr (same<From, f16>) {
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    y = to_float<To>(wide);
  } else if constexpr (same<From, f32> && same<To, f64>) {
    asm("cvt.f64.f32 %0, %1;" : "=d"(y) : "f"(x));
  } else if constexpr (same<From, f64> && same<To, f32>) {
    asm("cvt.rn.f32.f64 %0, %1;" : "=f"(y) : "d"(x));
  } else if constexpr (same<From, f32> && same<To, f16>) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
  } else if constexpr (same<From, f64> && same<To, f16>) {
    asm("cvt.rn.f16.f64 %0, %1;" : "=h"(y.bits) : "d"(x));
  } else {
    y = To(x);
  }
  return y;
}

template <class T> struct Limits {
  static constexpr bool is_signed = T(-1) < T(0);
  static constexpr T high = T(~0ull >> (64 - 8 * sizeof(T) + is_signed));
  static constexpr T low = is_signed ? T(-high - 1) : T(0);
};

// Whether x, rounded half to even, is a value of T. False for NaN. Where a bound is not exact in
// F it rounds to a power of two, and the test is still right.
template <class T, class F> INLINE bool in_range(F x) {
  return x >= F(f64(Limits<T>::low) - 0.5) && x < F(f64(Limits<T>::high) + 0.5);
}

// Round half to even and clip; NaN becomes 0. From f32 to 16 bits or fewer that is one instruction.
template <class T, class F> INLINE T to_integer(F x) {
  if constexpr (same<F, f32> && sizeof(T) <= 2) {
    i32 y;
    if constexpr (same<T, u8>) asm("cvt.rni.sat.u8.f32 %0, %1;" : "=r"(y) : "f"(x));
    if constexpr (same<T, i8>) asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(y) : "f"(x));
    if constexpr (same<T, u16>) asm("cvt.rni.sat.u16.f32 %0, %1;" : "=r"(y) : "f"(x));
    if constexpr (same<T, i16>) asm("cvt.rni.sat.s16.f32 %0, %1;" : "=r"(y) : "f"(x));
    return T(y);
  } else {
    if (in_range<T>(x)) return T(rint(x));
    return x < 0 ? Limits<T>::low : x > 0 ? Limits<T>::high : T(0);
  }
}

// The column of a thread's i-th access when a block's threads take `pack` values each in turn.
INLINE int interleaved(int i, int pack) { return (i * THREADS + threadIdx.x) * pack; }

enum Mode { REFLECT, MIRROR, NEAREST, CONSTANT, WRAP };

// Where an index outside an axis of `length` lands; -1 for the constant. Rare, so not inlined.
__device__ __noinline__ i64 fold_index(i64 index, i64 length, Mode mode) {
  if (mode == CONSTANT) return -1;
  if (mode == NEAREST || length == 1) return index < 0 ? 0 : length - 1;
  const i64 period = mode == WRAP ? length : mode == MIRROR ? 2 * length - 2 : 2 * length;
  if (index < -period || index >= period) index %= period;
  if (index < 0) index += period;
  return index < length ? index : period - index - (mode == REFLECT);
}

template <class Index> INLINE Index source_index(Index index, Index length, Mode mode) {
  return index >= 0 && index < length ? index : Index(fold_index(index, length, mode));
}

// Like `source_index` for an index that is less than `length` outside, but with no call. An index
// that is larger still, or one that stands for the constant, lands somewhere on the axis.
INLINE int near_index(int index, int length, Mode mode) {
  const int turn = mode == REFLECT;
  if (mode == WRAP) index += index < 0 ? length : index >= length ? -length : 0;
  if (mode == REFLECT || mode == MIRROR) index = min(max(index, -index - turn), 2 * length - 2 + turn - index);
  return max(mode == REFLECT || mode == MIRROR ? index : min(index, length - 1), 0);
}

template <int BYTES> struct Word;
template <> struct Word<1> { typedef u8 type; };
template <> struct Word<2> { typedef u16 type; };
template <> struct Word<4> { typedef u32 type; };
template <> struct Word<8> { typedef uint2 type; };
template <> struct Word<16> { typedef uint4 type; };

// N elements that move in one aligned access. They stay packed until they are used, so a load
// that is issued ahead of time has nothing waiting on it.
template <class T, int N> struct Pack {
  typedef typename Word<sizeof(T) * N>::type Bits;
  Bits bits;

  INLINE void load(const T* from) { bits = *reinterpret_cast<const Bits*>(from); }

  INLINE void copy_to(T* to) const { memcpy(to, &bits, sizeof(bits)); }

  template <class F> INLINE void unpack(F* to) const {
    T values[N];
    copy_to(values);
#pragma unroll
    for (int i = 0; i < N; ++i) to[i] = to_float<F>(values[i]);
  }

  static INLINE void store(T* to, const T* values) {
    Bits bits;
    memcpy(&bits, values, sizeof(bits));
    *reinterpret_cast<Bits*>(to) = bits;
  }
};

// Fills an array from an aligned address, N elements at a time.
template <int N, class T, int LENGTH> INLINE void load_packs(const T* from, T (&to)[LENGTH]) {
#pragma unroll
  for (int i = 0; i < LENGTH; i += N) {
    Pack<T, N> pack;
    pack.load(from + i);
    pack.copy_to(to + i);
  }
}

constexpr int FINISHES = sizeof(FINISH) - 1;

__host__ __device__ constexpr bool blends(int i = 0) {
  return i < FINISHES && (FINISH[i] == 's' || FINISH[i] == 'l' || FINISH[i] == 'r' || blends(i + 1));
}

constexpr bool BLENDS = blends();

// Two constants for each step of FINISH, and a spare one since an array may not be empty.
struct Constants { Real of[2 * FINISHES + 1]; };

// The parameters that every kernel takes before its own. `other` has the shape of `out`.
#define ARRAYS                                                                              \
  const In* __restrict__ in, Out* __restrict__ out, const Other* __restrict__ other, u64* tally, \
      const Constants constants

INLINE Real pointwise(char step, Real x, Real a, Real b, Real other) {
  switch (step) {
    case 'a': return multiply_add(x, a, b);
    case 'c': return x < a ? a : x > b ? b : x;
    case 't': return x > a;
    case 'q': return multiply_add(x, x, Real(0));
    case 's': return multiply_add(x, a, multiply_add(other, b, Real(-0.0)));
    case 'l': return x != x ? x : other != other ? other : hypot(x, other);
    default:  // 'r'
      x = multiply_add(-other, other, x);
      return sqrt(x < 0 ? Real(0) : x);
  }
}

INLINE Real other_at(const Other* other, i64 at) { return BLENDS ? to_float<Real>(other[at]) : 0; }

// Adds a thread's count to a total. One atomic for each thread would take longer than the filter.
INLINE void add_count(u64* total, u32 count) {
#if __CUDA_ARCH__ >= 800
  const u32 lanes = __activemask();
  count = __reduce_add_sync(lanes, count);
  if (threadIdx.x % 32 != __ffs(lanes) - 1) return;
#endif
  if (count) atomicAdd(total, u64(count));
}

// Turns sums into output pixels, and counts those that Out cannot hold.
struct Finisher {
  u32 lost = 0, nans = 0;  // the lost values are the clipped ones and the NaNs

  template <class T = Out>
  INLINE T operator()(Sum sum, const Constants& constants, Real other, bool counts = true) {
    Real x = to_float<Real>(sum);
#pragma unroll
    for (int i = 0; i < FINISHES; ++i)
      x = pointwise(FINISH[i], x, constants.of[2 * i], constants.of[2 * i + 1], other);
    if constexpr (is_float<T>) {
      const T y = to_float<T>(x);
      if (COUNT && counts) lost += isfinite(x) && !isfinite(to_float<Real>(y));
      return y;
    } else {
      if (COUNT && counts) {
        nans += x != x;
        lost += !in_range<T>(x);
      }
      return to_integer<T>(x);
    }
  }

  INLINE void report(u64* tally) const {
    if (COUNT) add_count(tally, lost - nans), add_count(tally + 1, nans);
  }
};
