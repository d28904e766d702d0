// A pixel-wise expression of operands that have any strides. Each row along the last axis is
// shared by `lanes` threads, which take its pixels in turn. So a thread divides only to find its row.
//
//   AXES           the number of axes
//   PIXELS         the most pixels that a thread takes
//   Count          an unsigned type that can count the threads' pixels
//   WORDS          the length of `words`, or 0 if they are too many and lie in device memory
//   OPERANDS       the number of operands; EACH_OPERAND(DO) calls DO with the slot and type of each
//   CONSTANTS      the number of constants
//   INSTRUCTIONS   the statements that compute one pixel, and leave it in RESULT

#include "ufuncs.cuh"

// The lengths of the axes; each operand's address and its strides in bytes; the bits of each
// constant; and each table's offset in `tables` and its length.
#if WORDS
struct Words { i64 of[WORDS]; };
#else
struct Words { const i64* of; };
#endif

__host__ __device__ constexpr int operand_word(int slot) { return AXES + slot * (1 + AXES); }

template <class T> INLINE T constant(const Words& words, int slot) {
  const i64 bits = words.of[operand_word(OPERANDS) + slot];
  T value;
  memcpy(&value, &bits, sizeof(T));
  return value;
}

template <class To, class From> INLINE To convert(From x) {
  if constexpr (same<To, From>) return x;
  else if constexpr (same<To, f16> && !is_float<From>) return to_float<f16>(f64(x));
  else if constexpr (is_float<To>) return to_float<To>(x);
  else if constexpr (is_float<From>) return to_integer<To>(x);
  else return To(x);
}

// A binary search, in which every thread takes the same number of steps.
template <class T> INLINE bool isin(T x, const i64* tables, const Words& words, int slot) {
  const int word = operand_word(OPERANDS) + CONSTANTS + 2 * slot;
  const T* table = reinterpret_cast<const T*>(tables + words.of[word]);
  int first = 0;
  for (int count = int(words.of[word + 1]); count > 1; count -= count / 2)
    if (np_less_equal(table[first + count / 2], x)) first += count / 2;
  return np_equal(table[first], x);
}

struct Pixel {
#define DECLARE(slot, T) T operand##slot;
  EACH_OPERAND(DECLARE)
};

// Reads an operand at a position in the thread's row, and then at every `lanes` pixels.
template <class T> struct Cursor {
  i64 address, step;

  INLINE Cursor(const Words& words, int slot, const Count (&position)[AXES], Count lanes) {
    const int word = operand_word(slot);
    address = words.of[word];
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) address += i64(position[axis]) * words.of[word + 1 + axis];
    step = i64(lanes) * words.of[word + AXES];
  }

  INLINE void read(T& value, bool is_inside) {
    typedef typename Word<sizeof(T)>::type Bits;
    Bits bits = {};
    if (is_inside) bits = __ldg(reinterpret_cast<const Bits*>(address));
    memcpy(&value, &bits, sizeof(T));
    address += step;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
NAME(ARRAYS, const i64* __restrict__ tables, const i64 threads, const i64 row_lanes, const u32 planes,
     const Words words) {
  // Blocks that run together take the same part of each plane, and share a frame through the cache.
  const u32 block = planes == 1 ? blockIdx.x : blockIdx.x % planes * (gridDim.x / planes) + blockIdx.x / planes;
  const Count thread = Count(block) * THREADS + threadIdx.x;
  if (thread >= Count(threads)) return;

  const Count lanes = Count(row_lanes), width = Count(words.of[AXES - 1]);
  const Count row = AXES == 1 ? 0 : thread / lanes, column = thread - row * lanes;
  Count position[AXES], rest = row;
  position[AXES - 1] = column;
#pragma unroll
  for (int axis = AXES - 2; axis >= 0; --axis) {
    position[axis] = axis ? rest % Count(words.of[axis]) : rest;
    rest /= Count(words.of[axis]);
  }

  // All loads are issued before the first is used.
  Pixel pixels[PIXELS];
#define START(slot, T) Cursor<T> cursor##slot(words, slot, position, lanes);
  EACH_OPERAND(START)
#pragma unroll
  for (int i = 0; i < PIXELS; ++i) {
#define READ(slot, T) cursor##slot.read(pixels[i].operand##slot, column + i * lanes < width);
    EACH_OPERAND(READ)
  }

  Out* target = out + (row * width + column);
#pragma unroll
  for (int i = 0; i < PIXELS; ++i, target += lanes) {
    const Pixel& pixel = pixels[i];
    INSTRUCTIONS
    if (column + i * lanes < width) *target = RESULT;
  }
}
