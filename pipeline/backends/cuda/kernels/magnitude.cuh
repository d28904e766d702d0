// Finds the largest of many changes. Without the sign bit, the bits of floats sort in the order of
// their magnitudes, and NaN sorts last, so it is never missed.

INLINE u32 magnitude(f32 x) { return __float_as_uint(x) & 0x7fffffffu; }
INLINE u64 magnitude(f64 x) { return u64(__double_as_longlong(x)) & 0x7fffffffffffffffull; }
typedef decltype(magnitude(Real())) Bits;

INLINE Bits change_between(Real was, Real is) { return magnitude(multiply_add(Real(-1), was, is)); }

// Reduces `most` across the warp into *place. Every lane must call it.
INLINE void note_largest(Bits most, Bits* place) {
  for (int apart = 16; apart; apart /= 2) most = max(most, __shfl_xor_sync(~0u, most, apart));
  if (threadIdx.x % 32 == 0 && most > *place) atomicMax(place, most);
}
