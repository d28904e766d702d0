// Connected components of a mask, numbered in raster order.
//
// The mask is packed into words of 32 pixels. A *segment* is a run of set bits in one word, and the
// segments are the nodes of a union-find. A word has at most 16, so a segment's id is 16 times its
// word plus half of its first bit. The lower id always becomes the parent, so each root is the first
// segment of its component, and counting the roots gives SciPy's numbers.
//
//   TASK_PACK    packs the mask, and makes each segment its own parent
//   TASK_JOIN    joins each segment to those that it touches in earlier words
//   TASK_ROOTS   points each segment at its root, and marks and counts the roots of each word
//   TASK_WRITE   writes the labels, given the running total of those counts
//   TASK_LOOK_UP replaces each pixel by its entry in a table

struct Geometry { i64 words, words_in_row, depth, height, width; };

INLINE i64 thread_index() { return i64(blockIdx.x) * THREADS + threadIdx.x; }

INLINE u32 segment_starts(u32 bits) { return bits & ~(bits << 1); }

// The id of the segment that holds a set bit.
INLINE u32 segment_at(u32 word, u32 bits, int bit) {
  return 16 * word + (31 - __clz(segment_starts(bits) << (31 - bit) >> (31 - bit))) / 2;
}

// Where a word's pixels lie in the image. A word beyond the last has none.
struct Span {
  i64 start;
  int length;

  INLINE Span(i64 word, const Geometry& g) {
    const u32 row = u32(word) / u32(g.words_in_row), x = (u32(word) - row * u32(g.words_in_row)) * 32;
    start = row * g.width + x;
    length = word < g.words ? int(min(g.width - x, i64(32))) : 0;
  }
};

#ifdef TASK_PACK
// A warp takes 32 words, one after another, so that its loads are contiguous.
extern "C" __global__ void NAME(const u8* __restrict__ mask, u32* words, u32* parents, const Geometry g,
                                int wanted) {
  const i64 word = thread_index();
  const int lane = threadIdx.x % 32;
  const Span span(word, g);
  bool is_set[32];
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const i64 start = __shfl_sync(~0u, span.start, i);
    const int length = __shfl_sync(~0u, span.length, i);
    is_set[i] = (lane < length ? mask[start + lane] != 0 : !wanted) == wanted;
  }
  u32 own = 0;
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const u32 bits = __ballot_sync(~0u, is_set[i]);
    if (lane == i) own = bits;
  }
  if (word >= g.words) return;
  words[word] = own;
  for (u32 starts = segment_starts(own); starts; starts &= starts - 1) {
    const u32 id = 16 * u32(word) + (__ffs(starts) - 1) / 2;
    parents[id] = id;
  }
}
#endif

#ifdef TASK_JOIN
// Other threads change the parents meanwhile, but only ever to another ancestor.
INLINE u32 root_of(volatile u32* parents, u32 id) {
  u32 parent = parents[id];
  while (parent != id) {
    const u32 above = parents[parent];
    if (above != parent) parents[id] = above;
    id = parent, parent = above;
  }
  return id;
}

__device__ void join(u32* parents, u32 one, u32 other) {
  while (true) {
    one = root_of(parents, one), other = root_of(parents, other);
    if (one == other) return;
    const u32 high = max(one, other), low = min(one, other);
    if (atomicCAS(parents + high, high, low) == high) return;
  }
}

extern "C" __global__ void NAME(const u32* __restrict__ words, u32* parents, const Geometry g,
                                int connectivity) {
  if (thread_index() >= g.words) return;
  const u32 word = thread_index(), own = words[word];
  if (!own) return;
  const int across = g.words_in_row, height = g.height;
  const int row = word / across, column = word % across, y = row % height, z = row / height % int(g.depth);
  const bool continues = column > 0 && (own & 1) && words[word - 1] >> 31;
  if (continues) join(parents, 16 * word, segment_at(word - 1, words[word - 1], 31));

  for (int neighbour = 0; neighbour < 4; ++neighbour) {
    const int dz = neighbour == 3 ? 0 : -1, dy = neighbour == 3 ? -1 : neighbour - 1;
    const int steps = (dz != 0) + (dy != 0);
    if (steps > connectivity || z + dz < 0 || y + dy < 0 || y + dy >= height) continue;
    const u32 at = word + (dz * height + dy) * across, theirs = words[at];
    const bool ends_before = column > 0 && words[at - 1] >> 31;
    auto join_at = [&](u32 contacts, int shift) {
      for (; contacts; contacts &= contacts - 1) {
        const int bit = __ffs(contacts) - 1;
        join(parents, segment_at(word, own, bit), segment_at(at, theirs, bit + shift));
      }
    };
    // An overlap that began in the word before has been joined there.
    join_at(segment_starts(own & theirs) & ~u32(continues && ends_before), 0);
    if (steps == connectivity) continue;
    const u32 alone = own & ~theirs;  // Only these can have a diagonal contact that is new.
    join_at(alone & theirs << 1 & ~(own << 1), -1);
    join_at(alone & theirs >> 1 & ~(own >> 1), 1);
    if ((alone & 1) && ends_before) join(parents, 16 * word, segment_at(at - 1, words[at - 1], 31));
    if (alone >> 31 && column + 1 < across && (words[at + 1] & 1))
      join(parents, segment_at(word, own, 31), 16 * (at + 1));
  }
}
#endif

#ifdef TASK_ROOTS
extern "C" __global__ void NAME(const u32* __restrict__ words, volatile u32* parents, u16* roots, u32* counts,
                                const Geometry g) {
  if (thread_index() >= g.words) return;
  const u32 word = thread_index();
  u32 found = 0;
  for (u32 starts = segment_starts(words[word]); starts; starts &= starts - 1) {
    const u32 id = 16 * word + (__ffs(starts) - 1) / 2;
    u32 root = id;
    // Each step is stored, which shortens the way for the segments that lead through this one.
    for (u32 above = parents[id]; above != root; above = parents[root]) parents[id] = root = above;
    if (root == id) found |= 1 << id % 16;
  }
  roots[word] = found, counts[word] = __popc(found);
}
#endif

#ifdef TASK_WRITE
extern "C" __global__ void NAME(const u32* __restrict__ words, const u32* __restrict__ parents,
                                const u16* __restrict__ roots, const u32* __restrict__ totals,
                                u32* __restrict__ out, i64* firsts, const Geometry g) {
  __shared__ u32 labels[THREADS][17];  // of each word's segments
  const i64 word = thread_index();
  const int lane = threadIdx.x % 32;
  const Span span(word, g);
  const u32 own = word < g.words ? words[word] : 0;
  for (u32 starts = segment_starts(own); starts; starts &= starts - 1) {
    const int bit = __ffs(starts) - 1;
    const u32 id = 16 * u32(word) + bit / 2, root = parents[id];
    const u32 label = totals[root / 16] - __popc(u32(roots[root / 16]) >> (root % 16 + 1));
    labels[threadIdx.x][bit / 2] = label;
    if (root == id) firsts[label - 1] = span.start + bit;
  }
  __syncwarp();
#pragma unroll 8
  for (int i = 0; i < 32; ++i) {
    const i64 start = __shfl_sync(~0u, span.start, i);
    const int length = __shfl_sync(~0u, span.length, i);
    const u32 bits = __shfl_sync(~0u, own, i);
    const u32 label = bits >> lane & 1 ? labels[threadIdx.x - lane + i][segment_at(0, bits, lane)] : 0;
    if (lane < length) out[start + lane] = label;
  }
}
#endif

#ifdef TASK_LOOK_UP
extern "C" __global__ void NAME(const Out* __restrict__ table, const u32* __restrict__ indices,
                                Out* __restrict__ out, i64 size) {
  const i64 first = i64(blockIdx.x) * THREADS * EACH + threadIdx.x;
#pragma unroll
  for (int i = 0; i < EACH; ++i)
    if (first + i * THREADS < size) out[first + i * THREADS] = table[indices[first + i * THREADS]];
}
#endif
