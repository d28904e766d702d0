// A rank of any large window, at a cost that follows the number of its runs.
//
// Each value is replaced by its ordinal in the sorted tile. As its window slides, a warp keeps count
// of the ordinals below a pivot. From there it walks the sorted list, 32 entries at a time, and counts
// those within the window until it reaches the rank. That place is the next pivot. The method is from
// Ben Weiss, "Fast isotropic median filtering" (2025).
//
//   SPAN       the number of bits in `members`
//
// Holes must hold the highest value.

#include "sliding.cuh"

struct Walk {
  const Index* order;
  const u32* members;  // a bit for each offset from a window's corner, set for the taps
  int pivot = 0;  // a multiple of 32
  int below = 0;  // the window's ordinals that are less

  // Returns the position of the value at `rank`, in the window with this corner.
  INLINE int find(int corner, int rank) {
    u32 position;
    const auto covered = [&] {
      position = order[pivot + lane()];  // what lies past the list's end comes after every rank
      const u32 offset = position - corner;
      return __ballot_sync(EVERY_LANE, offset < SPAN && __ldg(members + offset / 32) >> offset % 32 & 1);
    };
    u32 mask;
    if (below > rank) {
      do {
        pivot -= 32;
        below -= __popc(mask = covered());
      } while (below > rank);
    } else {
      while (below + __popc(mask = covered()) <= rank) below += __popc(mask), pivot += 32;
    }
    return warp_max(mask >> lane() & 1 && lanes_before(mask) == rank - below ? position : 0);
  }
};

// `ranks` has, by the count of valid pixels, the two ranks to average.
extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
NAME(ARRAYS, const Frame frame, const In cval, Workspace* scratch, FOOTPRINT, const u32* members, const int rank
#if HOLES
     , const u8* __restrict__ valid, const int2* __restrict__ ranks
#endif
) {
  extern __shared__ __align__(16) u8 memory[];
  SortedTile tile(memory, scratch);
  for (u32 number = blockIdx.x; number < frame.tiles; number += gridDim.x) {
    const Corner corner(frame, number);
    tile.load(in, frame, corner, cval);
    Index* const ordinals = tile.spare;
#pragma unroll 4
    for (int i = threadIdx.x; i < HELD; i += THREADS) ordinals[tile.order[i]] = i;
    __syncthreads();
#if HOLES
    tile.mark_holes(valid, frame, corner);
#endif
    const u32 nan_ordinals = is_float<In> ? tile.counts.nans : 0;  // NaN sorts first
    Walk walk{tile.order, members};
    int first_pivot = i64(HELD) * rank / tap_count / 32 * 32;

    each_line(frame, corner, [&](int position, i64 at, int length) {
      int lower = 0, nans = 0, holes = 0;  // this lane's share; `lower` is since the last step
      const auto count = [&](int offset, int sign) {
        const u32 entry = ordinals[position + offset], ordinal = HOLES ? entry & ~FLAG : entry;
        if (ordinal < walk.pivot) lower += sign;
        if (is_float<In> && ordinal < nan_ordinals) nans += sign;
        if (HOLES && entry & FLAG) holes += sign;
      };
      walk.pivot = first_pivot, walk.below = 0;
#pragma unroll 4
      for (int k = lane(); k < tap_count; k += 32) count(taps[k], 1);
#pragma unroll 1
      for (int i = 0;; at += frame.of[ALONG].out_stride, position += STEP) {
        walk.below += warp_sum(lower);
        lower = 0;
        const auto key_at = [&](int rank) -> Key { return tile.keys[walk.find(position, rank)]; };
        Out result = to_float<Out>(value_of(0));
        if (!nan_ordinals || !warp_sum(nans)) {
#if HOLES
          const int present = tap_count - warp_sum(holes);
          if (present) {
            const int2 two = ranks[present];
            const Key low = key_at(two.x), high = two.x < two.y ? key_at(two.y) : low;
            result = low < high ? midpoint(value_of(low), value_of(high)) : to_float<Out>(value_of(low));
          }
#else
          result = value_of(key_at(rank));
#endif
        }
        if (lane() == 0) out[at] = result;
        if (i == 0) first_pivot = walk.pivot;
        if (++i == length) break;
#pragma unroll 2
        for (int k = lane(); k < runs; k += 32) {
          const int2 run = ends[k];
          count(run.x, -1), count(run.y, 1);
        }
      }
    });
  }
}
