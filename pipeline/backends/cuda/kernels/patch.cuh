// Tiles whose results stay in registers while their input passes through shared memory.
//
// A window that is too large for shared memory is cut into chunks, and a patch is what the tile
// reads for one chunk. A block takes two tiles if their values fit one register.
//
//   PIXELS        results of a thread, for each tile
//   ALONG         the axis along which they lie

#include "order.cuh"
#include "tile.cuh"

// A thread's pixels are neighbours, except along the last axis, where that would cause bank conflicts.
constexpr int SPREAD = ALONG == DIMS - 1 ? tile_length(ALONG) / PIXELS : 1;
constexpr int STEP = SPREAD * held_stride(ALONG);  // between them, in a patch

__host__ __device__ constexpr int sources_before(int d) { return d ? held_length(d - 1) + sources_before(d - 1) : 0; }

struct __align__(sizeof(Offset) * PAIR) Sources { Offset of[PAIR]; };

struct Patch {
  Lane lanes[round_up(HELD, 4)];
  Sources sources[sources_before(DIMS)];  // `source_along` for each place along each axis

  // `origin` is the chunk's corner in the window, in values.
  INLINE void load(const In* __restrict__ in, const Frame& frame, const i32* origin, In cval) {
    each_axis([&](auto a) {
      constexpr int before = sources_before(decltype(a)::index);
#pragma unroll 1
      for (int i = threadIdx.x; i < a.held * PAIR; i += THREADS) {
        const Corner corner(frame, min(blockIdx.x * PAIR + i % PAIR, u32(frame.tiles - 1)));
        sources[before + i / PAIR].of[i % PAIR] = source_along(frame, a, corner.at[a.index] + origin[a.index] + i / PAIR);
      }
    });
    __syncthreads();
    constexpr int BATCH = 8 - PAIR;  // loads in flight
#pragma unroll 1
    for (int first = threadIdx.x; first < HELD; first += BATCH * THREADS) {
      Lane batch[BATCH];
#pragma unroll
      for (int b = 0; b < BATCH; ++b) batch[b] = read(in, min(first + b * THREADS, HELD - 1), cval);
#pragma unroll
      for (int b = 0; b < BATCH; ++b)
        if (first + b * THREADS < HELD) lanes[first + b * THREADS] = batch[b];
    }
    __syncthreads();
  }

  INLINE Lane read(const In* __restrict__ in, u32 i, In cval) const {
    Offset sums[PAIR] = {}, signs[PAIR] = {};
    each_axis([&](auto a) {
      constexpr int before = sources_before(decltype(a)::index);
      const Sources along = sources[before + (a.index ? i % a.held : i)];
      i /= a.held;
#pragma unroll
      for (int t = 0; t < PAIR; ++t) sums[t] += along.of[t], signs[t] |= along.of[t];
    });
    In pixels[PAIR];
#pragma unroll
    for (int t = 0; t < PAIR; ++t) pixels[t] = MODE == CONSTANT && signs[t] < 0 ? cval : in[sums[t]];
    return to_lane(pixels);
  }
};

static_assert(sizeof(Patch) <= SHARED_BYTES, "the host lays shared memory out alike");

// Where a thread's first pixel lies in the tile.
struct Place {
  int along[DIMS];
  int offset = 0;  // of its window's corner, in a patch

  INLINE Place() {
    u32 rest = threadIdx.x;
    each_axis([&](auto a) {
      const int threads = a.index == ALONG ? a.tile / PIXELS : a.tile;
      along[a.index] = rest % threads * (a.index == ALONG && ALONG < DIMS - 1 ? PIXELS : 1);
      offset += along[a.index] * a.stride;
      rest /= threads;
    });
  }
};

// A thread's pixels.
struct Results {
  Lane best[PIXELS];

  INLINE void start_from(Lane lane) {
#pragma unroll
    for (int p = 0; p < PIXELS; ++p) best[p] = lane;
  }

  INLINE void write(Out* __restrict__ out, const Frame& frame) const {
    const Place place;
#pragma unroll
    for (int t = 0; t < PAIR; ++t) {
      const Corner corner(frame, blockIdx.x * PAIR + t);  // beyond the result, if there is no such tile
      i64 at = 0;
      bool inside = true;
#pragma unroll
      for (int d = 0; d < DIMS; ++d) {
        at += (corner.at[d] + place.along[d]) * frame.of[d].out_stride;
        inside &= corner.at[d] + place.along[d] < frame.of[d].out;
      }
      const int room = inside ? min(frame.of[ALONG].out - corner.at[ALONG] - place.along[ALONG], i64(PIXELS * SPREAD)) : 0;
#pragma unroll
      for (int p = 0; p < PIXELS; ++p, at += SPREAD * frame.of[ALONG].out_stride)
        if (p * SPREAD < room) out[at] = from_lane(best[p], t);
    }
  }
};

// The lane that any other beats in `pick<UP>`.
template <bool UP, class L = Lane> INLINE L never_picked() {
  if constexpr (PAIR == 2) return UP ? 0 : ~0u;
  else if constexpr (is_float<L>) return UP ? -highest<L>() : highest<L>();
  else return UP ? Limits<L>::low : Limits<L>::high;
}
