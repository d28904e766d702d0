// A window that a warp slides along each line of a tile, whose values the block has sorted.
//
// A step reads only the two ends of each of the window's runs. The sort is a radix sort, so the
// workspace may be of any size, and the keys of any width.
//
//   ALONG      the axis of the lines
//   IN_SHARED  whether the workspace is in shared memory. Otherwise each block has one in `scratch`.
//   HOLES      whether `valid` marks the pixels that count

#include "order.cuh"
#include "tile.cuh"

constexpr u32 EVERY_LANE = ~0u;
constexpr int WARPS = THREADS / 32;
constexpr int DIGITS = 256;
constexpr int LINE = tile_length(ALONG), STEP = held_stride(ALONG);
constexpr int SEGMENT = round_up(HELD, 32 * WARPS) / WARPS;  // each warp's share of a list

typedef Choose<HELD <= 1 << 15, u16, u32>::type Index;
typedef Choose<sizeof(In) == 8, u64, Word<sizeof(In)>::type>::type StoredKey;
constexpr u32 FLAG = 1u << (8 * sizeof(Index) - 1);  // a spare bit of an index

struct Workspace {
  StoredKey keys[round_up(HELD, 32)];
  Index lists[2][round_up(HELD, 32)];
};

// The runs of the window, and all its taps, as offsets from its corner.
#define FOOTPRINT const int2* __restrict__ ends, const int runs, const i32* __restrict__ taps, const int tap_count

INLINE int lane() { return threadIdx.x % 32; }
INLINE int warp() { return threadIdx.x / 32; }
INLINE int lanes_before(u32 mask) { return __popc(mask & ((1u << lane()) - 1)); }

INLINE u32 warp_sum(u32 x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(EVERY_LANE, x);
#else
  for (int gap = 16; gap; gap /= 2) x += __shfl_xor_sync(EVERY_LANE, x, gap);
  return x;
#endif
}

INLINE u32 warp_max(u32 x) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(EVERY_LANE, x);
#else
  for (int gap = 16; gap; gap /= 2) x = max(x, __shfl_xor_sync(EVERY_LANE, x, gap));
  return x;
#endif
}

// What a block always has in shared memory.
struct Counts {
  u32 of[WARPS][DIGITS];
  u32 totals[DIGITS];
  u32 varying[2];  // the bits in which the keys differ
  u32 nans;
  u32 padding;  // to 16 bytes
};

static_assert(sizeof(Counts) + IN_SHARED * sizeof(Workspace) == SHARED_BYTES, "the host lays shared memory out alike");

// The input's index for a held position; negative for the constant.
INLINE Offset source_of(const Frame& frame, const Corner& corner, u32 position) {
  Offset sum = 0, sign = 0;
  each_axis([&](auto a) {
    const Offset along = source_along(frame, a, corner.at[a.index] + position % a.held);
    position /= a.held;
    sum += along, sign |= along;
  });
  return MODE == CONSTANT && sign < 0 ? -1 : sum;
}

struct SortedTile {
  Counts& counts;
  StoredKey* keys;  // by position
  Index* order;  // the positions, by ascending key
  Index* spare;  // for the kernel's own use, once the tile is sorted

  INLINE SortedTile(u8* memory, Workspace* scratch) : counts(*reinterpret_cast<Counts*>(memory)) {
    Workspace& space = IN_SHARED ? *reinterpret_cast<Workspace*>(memory + sizeof(Counts)) : scratch[blockIdx.x];
    keys = space.keys, order = space.lists[0], spare = space.lists[1];
  }

  INLINE void load(const In* __restrict__ in, const Frame& frame, const Corner& corner, In cval) {
    const auto key_at = [&](int position) {
      const Offset from = source_of(frame, corner, position);
      return key_of(from < 0 ? cval : in[from]);
    };
    __syncthreads();
    if (threadIdx.x == 0) counts.varying[0] = counts.varying[1] = counts.nans = 0;
    __syncthreads();
    const Key first = key_at(0);
    u64 varying = 0;
    u32 nans = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < HELD; i += THREADS) {
      const Key key = key_at(i);
      keys[i] = key, order[i] = i;
      varying |= key ^ first;
      nans += is_float<In> && key == 0;
    }
    atomicOr(counts.varying, u32(varying));
    if (sizeof(In) == 8) atomicOr(counts.varying + 1, u32(varying >> 32));
    if (nans) atomicAdd(&counts.nans, nans);
    __syncthreads();
#pragma unroll 1
    for (int shift = 0; shift < 8 * sizeof(In); shift += 8)
      if (u8(counts.varying[shift / 32] >> shift % 32)) sort_by_digit(shift);
  }

  // Sets the bit FLAG in `spare` at the position of each hole.
  INLINE void mark_holes(const u8* __restrict__ valid, const Frame& frame, const Corner& corner) {
#pragma unroll 4
    for (int i = threadIdx.x; i < HELD; i += THREADS) {
      const Offset from = source_of(frame, corner, i);
      if (from >= 0 && !valid[from]) spare[i] |= FLAG;
    }
    __syncthreads();
  }

  // A stable counting sort, in which each warp moves its own segment of the list.
  INLINE void sort_by_digit(int shift) {
    u32* const own = counts.of[warp()];
    const int start = warp() * SEGMENT, stop = min(start + SEGMENT, HELD);
    for (int digit = lane(); digit < DIGITS; digit += 32) own[digit] = 0;
    __syncwarp();
#pragma unroll 4
    for (int i = start + lane(); i < stop; i += 32) atomicAdd(own + u8(keys[order[i]] >> shift), 1);
    __syncthreads();
    if (threadIdx.x < DIGITS) {
      u32 total = 0;
      for (int w = 0; w < WARPS; ++w) {
        const u32 count = counts.of[w][threadIdx.x];
        counts.of[w][threadIdx.x] = total;
        total += count;
      }
      counts.totals[threadIdx.x] = total;
    }
    __syncthreads();
    for (u32 digit = lane(), lower = 0; digit < DIGITS; digit += 32) {
      u32 up_to = counts.totals[digit];
      for (int gap = 1; gap < 32; gap *= 2) {
        const u32 earlier = __shfl_up_sync(EVERY_LANE, up_to, gap);
        if (lane() >= gap) up_to += earlier;
      }
      own[digit] += lower + up_to - counts.totals[digit];
      lower += __shfl_sync(EVERY_LANE, up_to, 31);
    }
    __syncwarp();
#pragma unroll 2
    for (int first = start; first < stop; first += 32) {
      const bool is_entry = first + lane() < stop;
      const Index position = order[min(first + lane(), stop - 1)];
      const u32 digit = u8(keys[position] >> shift);
      u32 alike = __ballot_sync(EVERY_LANE, is_entry);
#pragma unroll
      for (int bit = 1; bit < DIGITS; bit *= 2) {
        const u32 set = __ballot_sync(EVERY_LANE, digit & bit);
        alike &= digit & bit ? set : ~set;
      }
      const u32 to = own[digit] + lanes_before(alike);
      __syncwarp();
      if (is_entry) spare[to] = position;
      if (alike >> lane() == 1) own[digit] = to + 1;  // by the last lane with this digit
      __syncwarp();
    }
    __syncthreads();
    Index* const sorted = spare;
    spare = order;
    order = sorted;
  }
};

// Calls visit(position, at, length) for each of the warp's lines. Those are the held position of its
// first window's corner, the index of its first result, and the number of its results.
template <class Visit> INLINE void each_line(const Frame& frame, const Corner& corner, Visit visit) {
  int lengths[DIMS], lines = 1;
  each_axis([&](auto a) {
    lengths[a.index] = min(i64(a.tile), frame.of[a.index].out - corner.at[a.index]);
    if (a.index != ALONG) lines *= lengths[a.index];
  });
#pragma unroll 1
  for (int line = lines * warp() / WARPS; line < lines * (warp() + 1) / WARPS; ++line) {
    int position = 0, rest = line;
    i64 at = 0;
    each_axis([&](auto a) {
      const int length = a.index == ALONG ? 1 : lengths[a.index], place = rest % length;
      rest /= length;
      position += place * a.stride;
      at += (corner.at[a.index] + place) * frame.of[a.index].out_stride;
    });
    visit(position, at, lengths[ALONG]);
  }
}
