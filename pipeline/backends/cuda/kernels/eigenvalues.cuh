// The eigenvalues of small symmetric matrices, in descending order. cpu/eigenvalues.py explains the
// method. The entries are xx, yx, yy, zx, zy and zz, and their magnitudes add up to about 1.
//
//   ROOT_GUESS   the coefficients of the polynomial from which Newton's method starts

INLINE f32 quotient(f32 a, f32 b) { return __fdividef(a, b); }
INLINE f64 quotient(f64 a, f64 b) { return a / b; }

INLINE f32 root(f32 x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE f64 root(f64 x) { return sqrt(x); }

template <class T> INLINE T squared_norm(T xx, T yx, T yy, T zx, T zy, T zz) {
  return xx * xx + yy * yy + zz * zz + 2 * (yx * yx + zx * zx + zy * zy);
}

template <class T> INLINE void eigenvalues(const T (&h)[3], T (&values)[2]) {
  const T mean = (h[0] + h[2]) / 2, half = (h[0] - h[2]) / 2;
  const T gap = root(half * half + h[1] * h[1]);
  values[0] = mean + gap;
  values[1] = mean - gap;
}

template <class T> INLINE void eigenvalues(const T (&h)[6], T (&values)[3]) {
  const T mean = (h[0] + h[2] + h[5]) * T(1.0 / 3);
  T xx = h[0] - mean, yx = h[1], yy = h[2] - mean, zx = h[3], zy = h[4], zz = h[5] - mean;
  const T spread = root(squared_norm(xx, yx, yy, zx, zy, zz) * T(1.0 / 6));
  const T inverse = quotient(T(1), max(spread, T(1e-18)));
  xx *= inverse, yx *= inverse, yy *= inverse, zx *= inverse, zy *= inverse, zz *= inverse;

  const T determinant = xx * (yy * zz - zy * zy) - yx * (yx * zz - zy * zx) + zx * (yx * zy - yy * zx);
  const T r = min(abs(determinant) / 2, T(1));
  constexpr f64 guess[] = {ROOT_GUESS};
  T e = (((T(guess[0]) * r + T(guess[1])) * r + T(guess[2])) * r + T(guess[3])) * r + T(guess[4]);
#pragma unroll
  for (int step = 0; step < sizeof(T) / 4; ++step) e -= quotient(e * (e * e - 3) - 2 * r, 3 * (e * e - 1));
  e = copysign(e, determinant);

  const T g = quotient(e, 2 * (e * e - 1)), a = 1 - g * e, b = e / 2 - g * (e * e - 3);
  const T gap = root(squared_norm(a * xx + b - g * (xx * xx + yx * yx + zx * zx),
                                  a * yx - g * (yx * (xx + yy) + zx * zy),
                                  a * yy + b - g * (yx * yx + yy * yy + zy * zy),
                                  a * zx - g * (zx * (xx + zz) + yx * zy),
                                  a * zy - g * (zy * (yy + zz) + yx * zx),
                                  a * zz + b - g * (zx * zx + zy * zy + zz * zz)) / 2);
  const T upper = gap - e / 2, lower = -gap - e / 2;
  values[0] = mean + spread * max(e, upper);
  values[1] = mean + spread * (e > 0 ? upper : lower);
  values[2] = mean + spread * min(e, lower);
}
