// NumPy's ufuncs for single values. Those that are reproducible give NumPy's bits: their f32
// versions are PTX, which keeps subnormal values, and no product can be fused with a sum.

typedef bool b8;

#define EXACT_1(name, ptx, wide)                         \
  INLINE f64 np_##name(f64 a) { return wide; }           \
  INLINE f32 np_##name(f32 a) {                          \
    f32 y;                                               \
    asm(ptx " %0, %1;" : "=f"(y) : "f"(a));              \
    return y;                                            \
  }
EXACT_1(negative, "neg.f32", -a)
EXACT_1(absolute, "abs.f32", fabs(a))
EXACT_1(sqrt, "sqrt.rn.f32", __dsqrt_rn(a))
EXACT_1(floor, "cvt.rmi.f32.f32", floor(a))
EXACT_1(ceil, "cvt.rpi.f32.f32", ceil(a))
EXACT_1(rint, "cvt.rni.f32.f32", rint(a))
EXACT_1(trunc, "cvt.rzi.f32.f32", trunc(a))

#define EXACT_2(name, ptx, wide)                         \
  INLINE f64 np_##name(f64 a, f64 b) { return wide(a, b); } \
  INLINE f32 np_##name(f32 a, f32 b) {                   \
    f32 y;                                               \
    asm(ptx " %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));  \
    return y;                                            \
  }
EXACT_2(add, "add.rn.f32", __dadd_rn)
EXACT_2(subtract, "sub.rn.f32", __dsub_rn)
EXACT_2(multiply, "mul.rn.f32", __dmul_rn)
EXACT_2(divide, "div.rn.f32", __ddiv_rn)

#define COMPARISON(name, ptx, sign)                                     \
  template <class T> INLINE bool np_##name(T a, T b) { return a sign b; } \
  INLINE bool np_##name(f32 a, f32 b) {                                 \
    u32 y;                                                              \
    asm("set." ptx ".u32.f32 %0, %1, %2;" : "=r"(y) : "f"(a), "f"(b));  \
    return y != 0;                                                      \
  }
COMPARISON(less, "lt", <)
COMPARISON(less_equal, "le", <=)
COMPARISON(greater, "gt", >)
COMPARISON(greater_equal, "ge", >=)
COMPARISON(equal, "eq", ==)
COMPARISON(not_equal, "neu", !=)

#define LIBRARY_1(name, function)                        \
  INLINE f32 np_##name(f32 a) { return function##f(a); } \
  INLINE f64 np_##name(f64 a) { return function(a); }
LIBRARY_1(exp, exp) LIBRARY_1(exp2, exp2) LIBRARY_1(expm1, expm1) LIBRARY_1(cbrt, cbrt)
LIBRARY_1(log, log) LIBRARY_1(log2, log2) LIBRARY_1(log10, log10) LIBRARY_1(log1p, log1p)
LIBRARY_1(sin, sin) LIBRARY_1(cos, cos) LIBRARY_1(tan, tan)
LIBRARY_1(sinh, sinh) LIBRARY_1(cosh, cosh) LIBRARY_1(tanh, tanh)
LIBRARY_1(arcsin, asin) LIBRARY_1(arccos, acos) LIBRARY_1(arctan, atan)
LIBRARY_1(arcsinh, asinh) LIBRARY_1(arccosh, acosh) LIBRARY_1(arctanh, atanh)

#define LIBRARY_2(name, function)                                  \
  INLINE f32 np_##name(f32 a, f32 b) { return function##f(a, b); } \
  INLINE f64 np_##name(f64 a, f64 b) { return function(a, b); }
LIBRARY_2(power, pow) LIBRARY_2(arctan2, atan2) LIBRARY_2(hypot, hypot) LIBRARY_2(copysign, copysign)

template <class T> INLINE bool np_isnan(T a) { return a != a; }
template <class T> INLINE bool np_isinf(T a) { return isinf(a); }
template <class T> INLINE bool np_isfinite(T a) { return isfinite(a); }

template <class T> INLINE T np_where(bool mask, T a, T b) { return mask ? a : b; }
template <class T> INLINE T np_minimum(T a, T b) { return np_less(a, b) || a != a ? a : b; }
template <class T> INLINE T np_maximum(T a, T b) { return np_greater(a, b) || a != a ? a : b; }
template <class T> INLINE T np_fmin(T a, T b) { return np_less(a, b) || b != b ? a : b; }
template <class T> INLINE T np_fmax(T a, T b) { return np_greater(a, b) || b != b ? a : b; }

template <class T> INLINE T np_sign(T a) {
  return a != a ? a : T(int(np_greater(a, T(0))) - int(np_less(a, T(0))));
}

INLINE f64 np_fmod(f64 a, f64 b) { return fmod(a, b); }

INLINE f64 np_remainder(f64 a, f64 b) {
  const f64 rest = fmod(a, b);
  return rest == 0 ? copysign(0.0, b) : (b < 0) != (rest < 0) ? rest + b : rest;
}

INLINE f64 np_floor_divide(f64 a, f64 b) {
  if (b == 0) return a / b;
  const f64 rest = fmod(a, b);
  const f64 nearly = (a - rest) / b - (rest != 0 && (b < 0) != (rest < 0));
  if (nearly == 0) return copysign(0.0, a / b);
  const f64 whole = floor(nearly);
  return nearly - whole > 0.5 ? whole + 1 : whole;
}

INLINE bool np_logical_and(bool a, bool b) { return a && b; }
INLINE bool np_logical_or(bool a, bool b) { return a || b; }
INLINE bool np_logical_xor(bool a, bool b) { return a != b; }
INLINE bool np_logical_not(bool a) { return !a; }

// These take i64 or u64. A count that is negative or above 63 shifts every bit out.
template <class T> INLINE T np_bitwise_and(T a, T b) { return a & b; }
template <class T> INLINE T np_bitwise_or(T a, T b) { return a | b; }
template <class T> INLINE T np_bitwise_xor(T a, T b) { return a ^ b; }
template <class T> INLINE T np_left_shift(T a, T b) { return u64(b) < 64 ? T(u64(a) << b) : T(0); }
template <class T> INLINE T np_right_shift(T a, T b) { return u64(b) < 64 ? a >> b : a >> 63 >> 1; }
