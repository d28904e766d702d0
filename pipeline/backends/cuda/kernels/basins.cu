// Climbing a distance map, by the rule in objects/basins.py. cpu/basins.py does the same.
//
//   TASK_CLIMB   gives each pixel the flat index that it climbs to, and marks the climbs across
//                the inner box
//   TASK_FOLLOW  replaces each of those indices by the end of its path

#ifdef TASK_CLIMB
struct Geometry { i64 size, depth, height, width; };
struct Bounds { i64 of[3][3]; };  // for z, y and x: the inner box's start and stop, and the reach

constexpr f32 WELL_INSIDE = 1.001f;  // times an offset's length; a higher pixel has it in sight

// Walks through the pixels that the line enters, from face to face. Ties go to z, then to y.
INLINE bool is_in_sight(const f32* at, int4 offset, int plane, int width) {
  const i64 nz = abs(offset.x), ny = abs(offset.y), nx = abs(offset.z);
  i64 tz = 1, ty = 1, tx = 1;  // The line next crosses a face of axis a at the time ta / na.
  for (int left = nz + ny + nx - 1; left > 0; --left) {
    if (nz && tz * ny <= ty * nz && tz * nx <= tx * nz) at += offset.x > 0 ? plane : -plane, tz += 2;
    else if (ny && ty * nx <= tx * ny) at += offset.y > 0 ? width : -width, ty += 2;
    else at += offset.z > 0 ? 1 : -1, tx += 2;
    if (*at == 0) return false;
  }
  return true;
}

// Whether a pixel is in the inner box, or with a `margin` of 1 within reach of it.
INLINE bool is_within(const Bounds& bounds, int margin, int z, int y, int x) {
  auto along = [&](const i64* own, int at) { return own[0] - margin * own[2] <= at && at < own[1] + margin * own[2]; };
  return along(bounds.of[0], z) && along(bounds.of[1], y) && along(bounds.of[2], x);
}

extern "C" __global__ void NAME(const f32* __restrict__ heights, const int4* __restrict__ offsets,
                                const f32* __restrict__ steepness, int count, int* targets, bool* crosses,
                                const Geometry g, const Bounds bounds) {
  if (i64(blockIdx.x) * THREADS + threadIdx.x >= g.size) return;
  const int index = blockIdx.x * THREADS + threadIdx.x;
  const f32 own = heights[index];
  int target = own == 0 ? -1 : index;
  bool is_crossing = false;
  if (own != 0) {
    const u32 depth = g.depth, height = g.height, width = g.width;
    const int x = index % width, y = index / width % height, z = index / width / height % depth;
    const int rows = is_within(bounds, 1, z, y, x) ? count : 0;
    f32 steepest = -1;
    bool has_seen = false;
    int4 best{};
    for (int row = 0, shell = 1; row < rows; ++row) {
      const int4 offset = offsets[row];
      if (offset.w != shell) {
        if (target != index || !has_seen) break;
        shell = offset.w, has_seen = false;
      }
      if (u32(z + offset.x) >= depth || u32(y + offset.y) >= height || u32(x + offset.z) >= width) continue;
      const int step = (offset.x * int(height) + offset.y) * int(width) + offset.z;
      const f32 other = heights[index + step], slope = other == own ? 0 : (other - own) * steepness[row];
      const bool is_better = (other > own || (other == own && step < 0)) && slope > steepest;
      if (other == 0 || (has_seen && !is_better)) continue;
      if (own * steepness[row] > WELL_INSIDE || is_in_sight(heights + index, offset, height * width, width)) {
        has_seen = true;
        if (is_better) target = index + step, steepest = slope, best = offset;
      }
    }
    is_crossing = is_within(bounds, 0, z, y, x) != is_within(bounds, 0, z + best.x, y + best.y, x + best.z);
  }
  targets[index] = target, crosses[index] = is_crossing;
}
#endif

#ifdef TASK_FOLLOW
// A thread writes only its own pixel. It stores each step, which shortens the way for the others.
extern "C" __global__ void NAME(volatile int* targets, i64 size) {
  const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (index >= size) return;
  int end = targets[index];
  if (end < 0) return;
  for (int next = targets[end]; next != end; next = targets[end]) targets[index] = end = next;
}
#endif
