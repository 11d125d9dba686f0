// AVX2, FMA and F16C: 16 registers of 8 lanes.
#include <immintrin.h>

#include "../kernels.h"

namespace {

constexpr int kLanes = 8;
constexpr int kLinearSums = 12, kPackedRows = 5;
constexpr int kByteRows = 2, kByteVectors = 1;
constexpr int kFewRows = 5;  // on Zen 3, a fifth faster than with the codes in registers
constexpr bool kHasWideDots = false;
constexpr int kPageRows = 4, kPageVectors = 2;
constexpr int kScanTokens = 2, kScanRun = 8;  // groups whose sums fit 16 bits

#include "../simd/vector.h"

ACCEL_INLINE Vec maximum(Vec a, Vec b) { return _mm256_max_ps(a, b); }
ACCEL_INLINE unsigned lanes_above(Vec x, float limit) {
  return _mm256_movemask_ps((Vec)(x > limit));
}

ACCEL_INLINE float lane_sum(Vec x) {
  __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  half += _mm_movehl_ps(half, half);
  return half[0] + half[1];
}

ACCEL_INLINE float lane_max(Vec x) {
  __m128 half = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  half = _mm_max_ps(half, _mm_movehl_ps(half, half));
  return _mm_max_ss(half, _mm_movehdup_ps(half))[0];
}

ACCEL_INLINE Vec load_float16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
ACCEL_INLINE Words load_uint16(const void* from) {
  return (Words)_mm256_cvtepu16_epi32(load<__m128i>(from));
}

ACCEL_INLINE Words load_uint8(const void* from) {
  return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
}

template <bool IsSigned>
ACCEL_INLINE Words to_bytes(const Ints (&x)[4]) {
  const __m256i low = _mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]);
  const __m256i high = _mm256_packs_epi32((__m256i)x[2], (__m256i)x[3]);
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  const __m256i bytes = IsSigned ? _mm256_packs_epi16(low, high) : _mm256_packus_epi16(low, high);
  return (Words)_mm256_permutevar8x32_epi32(bytes, order);
}

ACCEL_INLINE void store_bytes(void* to, const Ints (&x)[4]) { store(to, to_bytes<false>(x)); }
ACCEL_INLINE Words to_int8(const Ints (&x)[4]) { return to_bytes<true>(x); }

// A lane holds two 16-bit sums, each gaining two products a step. Given the intrinsics, GCC 12
// copies every sum and reorders the additions until the products spill.
ACCEL_INLINE Ints dot_step(Ints sums, Words unsigned_bytes, Words signed_bytes) {
  Ints products;
  asm volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
               : "+x"(sums), "=&x"(products)
               : "x"(unsigned_bytes), "x"(signed_bytes));
  return sums;
}

// A lane's sum gains the products of two pairs of 16-bit numbers.
ACCEL_INLINE Ints pair_step(Ints sums, Words a, Words b) {
  Ints products;
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
               : "+x"(sums), "=&x"(products)
               : "x"(a), "x"(b));
  return sums;
}

ACCEL_INLINE Ints dot_start(Words a, Words b) {
  return (Ints)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
}

ACCEL_INLINE Words splat_run(const void* from) {
  return (Words)_mm256_broadcastsi128_si256(load<__m128i>(from));
}
ACCEL_INLINE Words shuffle_bytes(Words runs, Words places) {
  return (Words)_mm256_shuffle_epi8((__m256i)runs, (__m256i)places);
}

template <class Halves>
ACCEL_INLINE Halves load_int8(const void* from) {
  return (Halves)_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(from)));
}

ACCEL_INLINE Ints signed_dot(Ints sums) {
  return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}
ACCEL_INLINE Ints unsigned_dot(Ints sums) {
  return (Ints)(((Words)sums & 0xffff) + ((Words)sums >> 16));
}

#include "../simd/all.h"

}  // namespace

const Kernels kAvx2Kernels = kThisBackend;
