// The work on single pixels that holes add. One of SURVEY, FILL, RENORMALISE, CENTRE and MARK is
// defined; backends/holes.py says what each is for.
//
//   PIXELS     pixels for each thread

// Floats are compared as doubles, since a comparison of two f32 would flush subnormal values.
template <class T> INLINE auto comparable(T x) {
  if constexpr (is_float<T>) return to_float<f64>(x);
  else return x;
}

// out[at] = pixel(at, in[at]). The results are held back, so that all the loads are in flight at once.
template <class Pixel>
INLINE void each_pixel(const In* __restrict__ in, Out* __restrict__ out, i64 size, Pixel pixel) {
  const i64 first = i64(blockIdx.x) * PIXELS * THREADS + threadIdx.x;
  if (first + (PIXELS - 1) * THREADS < size) {
    Out results[PIXELS];
#pragma unroll
    for (int p = 0; p < PIXELS; ++p) results[p] = pixel(first + p * THREADS, in[first + p * THREADS]);
#pragma unroll
    for (int p = 0; p < PIXELS; ++p) out[first + p * THREADS] = results[p];
  } else {
#pragma unroll 1
    for (i64 at = first; at < size; at += THREADS) out[at] = pixel(at, in[at]);
  }
}

#define KERNEL(...) \
  extern "C" __global__ void __launch_bounds__(THREADS) NAME(ARRAYS, const i64 size, __VA_ARGS__)

#if SURVEY
// tally[0] is set if there is a hole, and tally[1] if there is a valid pixel.
KERNEL(const In nodata, const int has_nodata) {
  int holes = 0, valids = 0;
  each_pixel(in, out, size, [&](i64, In pixel) {
    const auto x = comparable(pixel);
    const bool valid = x == x && !(has_nodata && x == comparable(nodata));
    holes |= !valid, valids |= valid;
    return Out(valid);
  });
  holes = __syncthreads_or(holes), valids = __syncthreads_or(valids);
  if (threadIdx.x == 0 && holes && !tally[0]) tally[0] = 1;
  if (threadIdx.x == 0 && valids && !tally[1]) tally[1] = 1;
}

#elif FILL
KERNEL(const u8* __restrict__ valid, const In value) {
  each_pixel(in, out, size, [&](i64 at, In x) { return valid[at] ? x : value; });
}

#elif RENORMALISE
KERNEL(const In* __restrict__ weights, const In full) {
  each_pixel(in, out, size, [&](i64 at, In sum) {
    return multiply_add(sum, full / weights[at], In(-0.0));
  });
}

#elif CENTRE
KERNEL(const In* __restrict__ weights, const Other* __restrict__ centre) {
  each_pixel(in, out, size, [&](i64 at, In sum) {
    const In weight = weights[at], own = to_float<In>(centre[at]);
    return weight == 0 ? sum : multiply_add(weight, own, sum);
  });
}

#else
template <class T> INLINE Out rounded(T x, Finisher& finish, const Constants& constants, bool counts) {
  if constexpr (same<T, Out>) return x;
  else return finish(to_float<Sum>(x), constants, Real(0), counts);
}

// If `valid` is null, every pixel is valid. A result that would equal `mark` becomes `below` or
// `above`, which both equal `mark` if there is no mark.
KERNEL(const u8* __restrict__ valid, const Out mark, const Out below, const Out above) {
  Finisher finish;
  u32 moved = 0;
  each_pixel(in, out, size, [&](i64 at, In x) {
    const bool is_valid = !valid || valid[at];
    const Out y = rounded(x, finish, constants, is_valid);
    if (!is_valid || (!is_float<Out> && comparable(x) != comparable(x))) return mark;
    if (comparable(y) != comparable(mark)) return y;
    moved += comparable(above) != comparable(mark);
    return to_float<f64>(x) < to_float<f64>(mark) ? below : above;
  });
  finish.report(tally);
  if (COUNT) add_count(tally + 2, moved);
}
#endif
