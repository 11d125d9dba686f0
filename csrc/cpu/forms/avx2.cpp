// AVX2, FMA and F16C: 16 registers of 8 lanes.
#include <immintrin.h>

#include "../kernels.h"

namespace {

constexpr int kLanes = 8;
constexpr int kLinearSums = 12;
constexpr int kPageRows = 4, kPageVectors = 2;

#include "../simd/vector.h"

ACCEL_INLINE Vec maximum(Vec a, Vec b) { return _mm256_max_ps(a, b); }
ACCEL_INLINE bool any_above(Vec x, float limit) { return _mm256_movemask_ps((Vec)(x > limit)); }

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
ACCEL_INLINE Words load_uint16(const void* from) { return (Words)_mm256_cvtepu16_epi32(load<__m128i>(from)); }

ACCEL_INLINE Words load_uint8(const void* from) {
  return (Words)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
}

ACCEL_INLINE void store_low_bytes(void* to, Ints x) {
  const __m256i lows = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
  const __m128i both = _mm_unpacklo_epi32(_mm256_castsi256_si128(lows), _mm256_extracti128_si256(lows, 1));
  store(to, _mm_cvtsi128_si64(both));
}

// A lane holds two 16-bit sums, each gaining two products a step, and is widened before one
// can pass `limit`.
constexpr int dot_steps(int limit, int largest_product) { return limit / (2 * largest_product); }

ACCEL_INLINE Ints dot_step(Ints sums, Words unsigned_bytes, Words signed_bytes) {
  sums = (Ints)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes));
  // Stops the compiler from reordering the additions, which spills the products.
  asm("" : "+x"(sums));
  return sums;
}

ACCEL_INLINE Ints signed_dot(Ints sums) { return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }
ACCEL_INLINE Ints unsigned_dot(Ints sums) { return (Ints)(((Words)sums & 0xffff) + ((Words)sums >> 16)); }

#include "../simd/all.h"

}  // namespace

const Kernels kAvx2Kernels = kThisForm;
