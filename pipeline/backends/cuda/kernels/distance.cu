// The Euclidean distance transform along one axis. cpu/distance.py does the same arithmetic, so no
// product here may be fused with a sum.
//
//   TASK_ROWS       from a mask, along its contiguous axis
//   TASK_ENVELOPES  from squared distances, in place, along the middle of three axes
//
// `weight` is the squared size of a pixel. If `unit` is not 0, the result is the distance itself
// times that number.

INLINE f64 infinity() { return __longlong_as_double(0x7ff0000000000000ll); }

INLINE f32 stored(f64 square, f64 unit) { return f32(unit ? sqrt(f64(f32(square))) * unit : square); }

INLINE f64 height(f64 base, f64 gap, f64 weight) {
  return __dadd_rn(base, __dmul_rn(weight, __dmul_rn(gap, gap)));
}

// The squared distance from a pixel of a run to the background at the run's ends.
INLINE f64 to_ends(int at, int start, int stop, int length, f64 weight) {
  const f64 before = start > 0 ? at - start + 1 : infinity(), after = stop < length ? stop - at : infinity();
  return height(0, min(before, after), weight);
}

#ifdef TASK_ROWS
// A warp takes a row, 32 pixels at a time.
extern "C" __global__ void NAME(const u8* __restrict__ mask, f32* __restrict__ out, i64 rows, int width,
                                f64 weight, f64 unit) {
  const i64 row = (i64(blockIdx.x) * THREADS + threadIdx.x) / 32;
  const int lane = threadIdx.x % 32;
  if (row >= rows) return;
  mask += row * width, out += row * width;
  auto background = [&](int first) { return __ballot_sync(~0u, first + lane < width && !mask[first + lane]); };

  int start = 0, stop = 0;  // of the runs that reach into these 32 pixels, and out of them
  for (int first = 0; first < width; first += 32) {
    const u32 zeros = background(first);
    if (!(zeros >> 31) && stop < first + 32) {
      u32 found = 0;
      for (stop = first + 32; stop < width && !(found = background(stop));) stop += 32;
      stop = found ? stop + __ffs(found) - 1 : width;
    }
    f32 result = 0;
    if (!(zeros >> lane & 1)) {
      const u32 below = zeros << (31 - lane), above = zeros >> lane;
      const int at = first + lane;
      const int own_start = below ? at - __clz(below) + 1 : start;
      result = stored(to_ends(at, own_start, above ? at + __ffs(above) - 1 : stop, width, weight), unit);
    }
    if (first + lane < width) out[first + lane] = result;
    if (zeros) start = first + 32 - __clz(zeros);
  }
}
#endif

#ifdef TASK_ENVELOPES
struct __align__(8) Parabola { int at; f32 base; };

// Each pixel of a run is the tip of a parabola. `stack` gets those that are lowest somewhere. It has
// the layout of the image, and a run uses only its own pixels of it.
INLINE void envelope(f32* line, Parabola* stack, i64 step, int start, int length, f64 weight, f64 unit) {
  line += start * step, stack += start * step;
  int count = 0, size = 0;
  Parabola first{}, second{};  // the top two of the stack
  for (f32 next = line[0]; next != 0; ++size) {
    const f32 base = next;
    next = start + size + 1 < length ? line[(size + 1) * step] : 0;
    if (isinf(base)) continue;
    const f64 own = height(base, size, weight);
    while (count > 1) {
      const f64 middle = height(second.base, second.at, weight);
      const f64 rise = middle - height(first.base, first.at, weight);
      if (__dmul_rn(rise, size - second.at) < __dmul_rn(own - middle, second.at - first.at)) break;
      second = first;
      if (--count > 1) first = stack[(count - 2) * step];
    }
    first = second, second = {size, base};
    stack[count++ * step] = second;
  }

  if (count > 0) first = stack[0];
  if (count > 1) second = stack[step];
  for (int at = 0, following = 1; at < size; ++at) {
    f64 best = count ? height(first.base, at - first.at, weight) : infinity();
    while (following < count) {
      const f64 other = height(second.base, at - second.at, weight);
      if (other > best) break;
      best = other, first = second;
      if (++following < count) second = stack[following * step];
    }
    line[at * step] = stored(min(best, to_ends(start + at, start, start + size, length, weight)), unit);
  }
}

// The background cuts each line into runs. A thread takes those that start in its 32 pixels. Other
// threads may be writing there, but they never change whether a pixel is 0.
extern "C" __global__ void NAME(f32* squares, Parabola* stack, i64 planes, int length, i64 width, f64 weight,
                                f64 unit) {
  const i64 thread = i64(blockIdx.x) * THREADS + threadIdx.x, parts = (length + 31) / 32;
  const i64 plane = thread / width / parts, line = plane * length * width + thread % width;
  const int first = thread / width % parts * 32;
  if (plane >= planes) return;
  u32 inside = 0;
#pragma unroll
  for (int i = 0; i < 32; ++i) inside |= u32(first + i < length && squares[line + (first + i) * width] != 0) << i;
  const u32 before = (inside & 1) && first > 0 && squares[line + (first - 1) * width] != 0;
  for (u32 starts = inside & ~(inside << 1 | before); starts; starts &= starts - 1)
    envelope(squares + line, stack + line, width, first + __ffs(starts) - 1, length, weight, unit);
}
#endif
