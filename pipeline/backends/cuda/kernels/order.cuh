// Helpers that the rank kernels share for comparing values of type In.

template <bool CONDITION, class A, class B> struct Choose { typedef A type; };
template <class A, class B> struct Choose<false, A, B> { typedef B type; };

// Turns -0 into 0, since the kernels differ in which of the two they pick.
template <class T> INLINE T tidy(T x) {
  if constexpr (is_float<T>) return multiply_add(x, T(1), T(0));
  else return x;
}

// An unsigned key that sorts like the values. NaN, and no other float, has the key 0.
typedef Choose<sizeof(In) == 8, u64, u32>::type Key;
constexpr Key SIGN = Key(1) << (8 * sizeof(In) - 1);

template <class T> INLINE Key key_of(T x) {
  if constexpr (is_float<T>) {
    Key bits;
    x = tidy(x);
    memcpy(&bits, &x, sizeof(x));
    return x != x ? 0 : bits & SIGN ? ~bits : bits | SIGN;
  } else {
    return Key(x) - Key(Limits<T>::low);
  }
}

template <class T = In> INLINE T value_of(Key key) {
  if constexpr (is_float<T>) {
    T x;
    key = key & SIGN ? key ^ SIGN : ~key;
    memcpy(&x, &key, sizeof(x));
    return x;
  } else {
    return T(key + Key(Limits<T>::low));
  }
}

// The value that sorts last.
template <class T = In> INLINE T highest() {
  if constexpr (is_float<T>) return to_float<T>(__int_as_float(0x7f800000));
  else return Limits<T>::high;
}

// The mean of two values, of which `a` is the lower. An integer one is rounded half to even.
template <class T> INLINE Out midpoint(T a, T b) {
  if constexpr (is_float<Out>) {
    const Out half = multiply_add(to_float<Out>(a), Out(0.5), Out(0));
    return multiply_add(to_float<Out>(b), Out(0.5), half);
  } else {
    const T floor = (a >> 1) + (b >> 1) + (a & b & 1);
    return floor + ((a ^ b) & floor & 1);
  }
}

// A register's worth of pixels: two of up to 16 bits, which one instruction compares, or else one.
constexpr int PAIR = sizeof(In) <= 2 ? 2 : 1;
typedef Choose<PAIR == 2, u32, In>::type Lane;

template <class T> INLINE Lane to_lane(const T* pixels) {
  if constexpr (PAIR == 2) return __byte_perm(key_of(pixels[0]), key_of(pixels[1]), 0x5410);
  else return tidy(pixels[0]);
}

template <class L> INLINE In from_lane(L lane, int i) {
  if constexpr (PAIR == 2) return value_of(lane >> 16 * i);
  else return lane;
}

// The lower or higher of each pixel. NaN wins either way.
template <bool UP, class L> INLINE L pick(L a, L b) {
  if constexpr (PAIR == 2) {
    return UP ? __vmaxu2(a, b) : __vminu2(a, b);
#if __CUDA_ARCH__ >= 800
  } else if constexpr (same<L, f32>) {
    f32 y;
    if constexpr (UP) asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
    else asm("min.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
    return y;
#endif
  } else if constexpr (same<L, f32>) {
    const Key x = key_of(a), y = key_of(b);  // comparing the floats would flush subnormals
    return value_of<f32>(UP ? max(x - 1, y - 1) + 1 : min(x, y));
  } else {
    return (UP ? a > b : a < b) || a != a ? a : b;
  }
}
