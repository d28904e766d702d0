// A rank of a large box, at a cost that hardly depends on the box or the dtype.
//
// A block sorts all that a tile's windows hold, once, with each value's position. Every pixel then
// walks the sorted list and counts the entries within its window, 32 at a time: for each bucket of
// 32 and each axis, a bit mask says which entries a window at that place covers.
//
//   K0, K1, K2    the box; an axis that is not there has 1
//   T0, T1, T2    the tile: powers of two, up to 32, with T2 dividing THREADS
//   SORTED        entries in the list: a power of two
//   REST          unfiltered axes

#include "order.cuh"

constexpr int E0 = T0 + K0 - 1, E1 = T1 + K1 - 1, E2 = T2 + K2 - 1;
constexpr int PIXELS = T0 * T1 * T2 / THREADS;
constexpr int CHUNK = 32;  // buckets whose masks are held at once

typedef Choose<sizeof(In) <= 2, u32, u64>::type Entry;  // the key, then 16 bits of position

struct Axis { i64 length, first, out, in_stride, out_stride; };
struct Frame { Axis box[3], rest[REST]; };

INLINE void order(Entry* list, int i, int j) {
  const Entry a = list[i], b = list[j];
  list[i] = min(a, b);
  list[j] = max(a, b);
}

// Eight entries, `gap` apart, through the three halving steps of a bitonic merge.
INLINE void halve_thrice(Entry* first, int gap) {
  Entry eight[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) eight[i] = first[i * gap];
#pragma unroll
  for (int step = 4; step > 0; step /= 2) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      if (!(i & step)) order(eight, i, i + step);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) first[i * gap] = eight[i];
}

INLINE void sort(Entry* list) {
  for (int half = 1; half < SORTED; half *= 2) {
#pragma unroll 4
    for (int pair = threadIdx.x; pair < SORTED / 2; pair += THREADS) {
      const int i = 2 * pair - (pair & (half - 1));
      order(list, i, i ^ (2 * half - 1));
    }
    __syncthreads();
    for (int step = half / 2; step > 0; step /= 2) {
      if (step >= 32) {  // smaller steps would cause bank conflicts in halve_thrice
        step /= 4;
        for (int group = threadIdx.x; group < SORTED / 8; group += THREADS)
          halve_thrice(list + 8 * group - 7 * (group & (step - 1)), step);
      } else {
#pragma unroll 4
        for (int pair = threadIdx.x; pair < SORTED / 2; pair += THREADS) {
          const int i = 2 * pair - (pair & (step - 1));
          order(list, i, i + step);
        }
      }
      __syncthreads();
    }
  }
}

// For each of the tile's T places along an axis, which of the warp's entries its window covers.
template <int T, int K> INLINE void write_masks(u32* masks, int position) {
  u32 mine = 0;
#pragma unroll
  for (int place = 0; place < T; ++place) {
    const u32 mask = __ballot_sync(~0u, u32(position - place) < K);
    if (threadIdx.x % 32 == place) mine = mask;
  }
  if (threadIdx.x % 32 < T) masks[threadIdx.x % 32] = mine;
}

extern "C" __global__ void __launch_bounds__(THREADS, 4)
NAME(ARRAYS, const Frame frame, const int rank, const Mode mode, const In cval) {
  extern __shared__ __align__(16) u8 memory[];
  Entry* list = reinterpret_cast<Entry*>(memory);
  __shared__ u32 masks[CHUNK][T0 + T1 + T2];
  __shared__ int nans;  // the number of NaNs, which sort first

  constexpr int TILE[3] = {T0, T1, T2};
  u32 block = blockIdx.x;
  i64 corner[3];
#pragma unroll
  for (int d = 2; d >= 0; --d) {
    const u32 tiles = (frame.box[d].out + TILE[d] - 1) / TILE[d];
    corner[d] = i64(block % tiles) * TILE[d];
    block /= tiles;
  }
  i64 in_base = 0, out_base = 0;
#pragma unroll
  for (int d = 0; d < REST; ++d) {
    const u32 length = frame.rest[d].length;
    in_base += block % length * frame.rest[d].in_stride;
    out_base += block % length * frame.rest[d].out_stride;
    block /= length;
  }

  if (threadIdx.x == 0) nans = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < SORTED; i += THREADS) {
    Entry entry = ~Entry(0);  // padding sorts last, so no walk reaches it
    if (i < E0 * E1 * E2) {
      const int position[3] = {i / (E1 * E2), i / E2 % E1, i % E2};
      i64 at = in_base;
      bool outside = false;
#pragma unroll
      for (int d = 0; d < 3; ++d) {
        const Axis axis = frame.box[d];
        const i64 index = source_index(axis.first + corner[d] + position[d], axis.length, mode);
        outside |= index < 0;
        at += index * axis.in_stride;
      }
      const Key key = key_of(outside ? cval : in[at]);
      if (is_float<In> && key == 0) atomicAdd(&nans, 1);
      entry = Entry(key) << 16 | i;
    }
    list[i] = entry;
  }
  __syncthreads();
  sort(list);

  // For each pixel: the entries still to pass, and the last bucket that it reached with that count.
  int ahead[PIXELS], bucket[PIXELS] = {}, skip[PIXELS] = {};
  u32 covered[PIXELS] = {}, spoiled[PIXELS] = {};
#pragma unroll
  for (int p = 0; p < PIXELS; ++p) ahead[p] = rank;
  for (int chunk = 0;; chunk += CHUNK) {
    for (int b = threadIdx.x / 32; b < CHUNK; b += THREADS / 32) {
      const int i = list[(chunk + b) * 32 + threadIdx.x % 32] & 0xffff;
      if (K0 > 1) write_masks<T0, K0>(masks[b], i / (E1 * E2));
      write_masks<T1, K1>(masks[b] + T0, i / E2 % E1);
      write_masks<T2, K2>(masks[b] + T0 + T1, i % E2);
    }
    __syncthreads();
#pragma unroll 4
    for (int b = 0; b < CHUNK; ++b) {
      const u32 across = masks[b][T0 + T1 + threadIdx.x % T2];
      const int here = is_float<In> ? nans - (chunk + b) * 32 : 0;
      const u32 not_numbers = here <= 0 ? 0 : here >= 32 ? ~0u : (1u << here) - 1;
#pragma unroll
      for (int p = 0; p < PIXELS; ++p) {
        const u32 row = (p * THREADS + threadIdx.x) / T2;
        const u32 mask = across & masks[b][T0 + row % T1] & (K0 > 1 ? masks[b][row / T1] : ~0u);
        spoiled[p] |= mask & not_numbers;
        if (ahead[p] >= 0) bucket[p] = chunk + b, skip[p] = ahead[p], covered[p] = mask;
        ahead[p] -= __popc(mask);
      }
    }
    bool walking = false;
#pragma unroll
    for (int p = 0; p < PIXELS; ++p) walking |= ahead[p] >= 0;
    if (!__syncthreads_or(walking)) break;
  }

#pragma unroll
  for (int p = 0; p < PIXELS; ++p) {
    for (; skip[p]; --skip[p]) covered[p] &= covered[p] - 1;
    const Key key = spoiled[p] ? 0 : list[bucket[p] * 32 + __ffs(covered[p]) - 1] >> 16;
    const int i = p * THREADS + threadIdx.x, position[3] = {i / (T1 * T2), i / T2 % T1, i % T2};
    i64 at = out_base;
    bool wanted = true;
#pragma unroll
    for (int d = 0; d < 3; ++d) {
      wanted &= corner[d] + position[d] < frame.box[d].out;
      at += (corner[d] + position[d]) * frame.box[d].out_stride;
    }
    if (wanted) out[at] = value_of(key);
  }
}
