// The commonest value of any large window, at a cost that follows the number of its runs.
//
// The tile's distinct values are numbered in ascending order, and each warp slides a histogram of
// those levels. With more levels than the histogram has bins, it goes along the line again for the rest.

#include "sliding.cuh"

// Writes each position's level to `tile.spare`, and a position of each level to `tile.order`.
// Returns the number of levels.
INLINE u32 number_levels(SortedTile& tile) {
  const int start = warp() * SEGMENT, stop = min(start + SEGMENT, HELD);
  const auto rises = [&](int i) {
    return __ballot_sync(EVERY_LANE, i > 0 && i < stop && tile.keys[tile.order[i]] != tile.keys[tile.order[i - 1]]);
  };
  u32 level = 0;
  for (int first = start; first < stop; first += 32) level += __popc(rises(first + lane()));
  if (lane() == 0) tile.counts.totals[warp()] = level;
  __syncthreads();
  const u32 in_segment = lane() < WARPS ? tile.counts.totals[lane()] : 0;
  level = warp_sum(lane() < warp() ? in_segment : 0);
  for (int first = start; first < stop; first += 32) {
    const u32 mask = rises(first + lane());
    const int i = first + lane();
    const u32 own = mask >> lane() & 1;
    if (i < stop) tile.spare[tile.order[i]] = level + lanes_before(mask) + own + (own || i == 0 ? FLAG : 0);
    level += __popc(mask);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < HELD; i += THREADS)
    if (tile.spare[i] & FLAG) tile.order[tile.spare[i] ^= FLAG] = i;  // the first of its level
  __syncthreads();
  return warp_sum(in_segment) + 1;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS)
NAME(ARRAYS, const Frame frame, const In cval, Workspace* scratch, FOOTPRINT, const u8* __restrict__ valid) {
  extern __shared__ __align__(16) u8 memory[];
  SortedTile tile(memory, scratch);
  u32* const bins = tile.counts.of[warp()];
  constexpr int KEPT = (LINE + 31) / 32;  // results of a line that each lane keeps

  for (u32 number = blockIdx.x; number < frame.tiles; number += gridDim.x) {
    const Corner corner(frame, number);
    tile.load(in, frame, corner, cval);
    const u32 levels = number_levels(tile);
    if (HOLES) tile.mark_holes(valid, frame, corner);  // which puts them beyond every level
    const bool has_nan = is_float<In> && tile.counts.nans;  // it is then level 0

    each_line(frame, corner, [&](int position, i64 at, int length) {
      u32 most[KEPT] = {}, commonest[KEPT] = {};
#pragma unroll 1
      for (u32 lowest = 0; lowest < levels; lowest += DIGITS) {
        const u32 used = min(levels - lowest, u32(DIGITS));
        const Index* window = tile.spare + position;
        const auto add = [&](u32 level, u32 change) {
          if (level - lowest < used) atomicAdd(bins + (level - lowest), change);
        };
        for (int bin = lane(); bin < used; bin += 32) bins[bin] = 0;
        __syncwarp();
#pragma unroll 4
        for (int k = lane(); k < tap_count; k += 32) add(window[taps[k]], 1);
#pragma unroll 1
        for (int i = 0;; window += STEP) {
          __syncwarp();
          u32 best = 0;  // a count, and then its bin counted down, so that the lowest wins a tie
          for (int bin = lane(); bin < used; bin += 32) {
            const u32 count = has_nan && lowest + bin == 0 && bins[0] ? ~0u : bins[bin];
            best = max(best, min(count, ~0u / DIGITS) * DIGITS + (DIGITS - 1 - bin));
          }
          best = warp_max(best);
#pragma unroll
          for (int k = 0; k < KEPT; ++k) {
            if (32 * k + lane() == i && best / DIGITS > most[k])
              most[k] = best / DIGITS, commonest[k] = lowest + DIGITS - 1 - best % DIGITS;
          }
          __syncwarp();
          if (++i == length) break;
          for (int k = lane(); k < runs; k += 32) {
            const u32 leaving = window[ends[k].x], entering = window[ends[k].y];
            if (leaving != entering) add(leaving, ~0u), add(entering, 1);
          }
        }
      }
#pragma unroll
      for (int k = 0; k < KEPT; ++k) {
        const int i = 32 * k + lane();
        if (i < length) out[at + i * frame.of[ALONG].out_stride] = value_of(tile.keys[tile.order[commonest[k]]]);
      }
    });
  }
}
