// Vector types of kLanes lanes, on the compiler's vector extensions.
//
// The headers in this folder are written once and compiled by each file in backends/, inside that
// file's anonymous namespace, after it has set its register counts and its few primitives.

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t HalfWords __attribute__((vector_size(4 * kLanes)));

#define ACCEL_ALWAYS __attribute__((always_inline))
#define ACCEL_INLINE inline ACCEL_ALWAYS
// Accumulators stay in registers only if every loop over them is unrolled.
#define ACCEL_UNROLL _Pragma("GCC unroll 16")

template <class V = Vec>
ACCEL_INLINE V load(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
ACCEL_INLINE void store(void* to, V v) {
  __builtin_memcpy(to, &v, sizeof v);
}

ACCEL_INLINE Vec splat(float x) { return x - Vec{}; }
ACCEL_INLINE Words splat_word(const void* from) { return load<uint32_t>(from) - Words{}; }
ACCEL_INLINE Vec to_float(Ints x) { return __builtin_convertvector(x, Vec); }
ACCEL_INLINE Vec keep(Ints mask, Vec x) { return (Vec)(mask & (Ints)x); }

ACCEL_INLINE Ints lane_index() {
  static constexpr int32_t kIndices[kMaxLanes] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                  8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kIndices);
}

// Lane i is lane Place[i] of `a` followed by `b`.
template <int... Place>
ACCEL_INLINE Vec pick(Vec a, Vec b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Place...);
#else
  return __builtin_shuffle(a, b, Ints{Place...});
#endif
}

using Lanes = std::make_integer_sequence<int, kLanes>;

template <int Span, class Join, int... Lane>
ACCEL_INLINE Vec fold_spans(Vec (&x)[kLanes], Join join,
                            std::integer_sequence<int, Lane...> lanes) {
  ACCEL_UNROLL for (int i = 0; i < kLanes; i += 2 * Span) {
    x[i] = join(pick<(Lane & Span ? kLanes + Lane : Lane)...>(x[i], x[i + Span]),
                pick<(Lane & Span ? kLanes + Lane - Span : Lane + Span)...>(x[i], x[i + Span]));
  }
  if constexpr (2 * Span < kLanes) return fold_spans<2 * Span>(x, join, lanes);
  return x[0];
}

// Lane i joins all the lanes of x[i], which is overwritten.
template <class Join>
ACCEL_INLINE Vec fold_each(Vec (&x)[kLanes], Join join) {
  return fold_spans<1>(x, join, Lanes{});
}

// The address may lie outside any buffer, which a prefetch allows and pointer arithmetic does not.
ACCEL_INLINE void prefetch(const void* base, ptrdiff_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset), 0,
                     3);
}

template <int Bytes>
ACCEL_INLINE void prefetch_run(const uint8_t* at, ptrdiff_t ahead) {
  ACCEL_UNROLL for (int line = 0; line < Bytes; line += 64) prefetch(at, ahead + line);
}

constexpr int lesser(int a, int b) { return a < b ? a : b; }
constexpr int greater(int a, int b) { return a > b ? a : b; }
constexpr float larger(float a, float b) { return a > b ? a : b; }

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls body(Constant<count>) for a count between 1 and Most.
template <int Most, class Body>
ACCEL_INLINE void with_constant(int count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(Constant<Most>{});
}
