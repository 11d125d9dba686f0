// AVX-512 with VNNI: 32 registers of 16 lanes. PyTorch's own matrix product uses them, so a
// prefill needs them to keep up with it.
#include <immintrin.h>

#include "../kernels.h"

namespace {

constexpr int kLanes = 16;
constexpr int kLinearSums = 24, kPackedRows = 8;
constexpr int kByteRows = 2, kByteVectors = 2, kFewRows = 0;
constexpr bool kHasWideDots = true;
constexpr int kPageRows = 6, kPageVectors = 4;
constexpr int kScanTokens = 4, kScanRun = 64;

#include "../simd/vector.h"

ACCEL_INLINE Vec maximum(Vec a, Vec b) { return _mm512_max_ps(a, b); }
ACCEL_INLINE unsigned lanes_above(Vec x, float limit) {
  return _mm512_cmp_ps_mask(x, splat(limit), _CMP_GT_OQ);
}
ACCEL_INLINE float lane_sum(Vec x) { return _mm512_reduce_add_ps(x); }
ACCEL_INLINE float lane_max(Vec x) { return _mm512_reduce_max_ps(x); }

ACCEL_INLINE Vec load_float16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
ACCEL_INLINE Words load_uint16(const void* from) {
  return (Words)_mm512_cvtepu16_epi32(load<__m256i>(from));
}
ACCEL_INLINE Words load_uint8(const void* from) {
  return (Words)_mm512_cvtepu8_epi32(load<__m128i>(from));
}

ACCEL_INLINE void store_bytes(uint8_t* to, const Ints (&x)[4]) {
  ACCEL_UNROLL for (int v = 0; v < 4; ++v)
      store(to + v * kLanes, _mm512_cvtepi32_epi8((__m512i)x[v]));
}

ACCEL_INLINE Words to_int8(const Ints (&x)[4]) {
  const __m512i low = _mm512_packs_epi32((__m512i)x[0], (__m512i)x[1]);
  const __m512i high = _mm512_packs_epi32((__m512i)x[2], (__m512i)x[3]);
  const Ints order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return (Words)_mm512_permutexvar_epi32((__m512i)order, _mm512_packs_epi16(low, high));
}

ACCEL_INLINE Ints dot_step(Ints sums, Words unsigned_bytes, Words signed_bytes) {
  // GCC 12 surrounds the intrinsic with two register copies.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sums;
}

ACCEL_INLINE Ints pair_step(Ints sums, Words a, Words b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

ACCEL_INLINE Ints dot_start(Words a, Words b) { return dot_step(Ints{}, a, b); }

ACCEL_INLINE Words splat_run(const void* from) {
  return (Words)_mm512_broadcast_i32x4(load<__m128i>(from));
}
ACCEL_INLINE Words shuffle_bytes(Words runs, Words places) {
  return (Words)_mm512_shuffle_epi8((__m512i)runs, (__m512i)places);
}

template <class Halves>
ACCEL_INLINE Halves load_int8(const void* from) {
  return (Halves)_mm256_cvtepi8_epi16(load<__m128i>(from));
}

ACCEL_INLINE Ints signed_dot(Ints sums) { return sums; }
ACCEL_INLINE Ints unsigned_dot(Ints sums) { return sums; }

#include "../simd/all.h"

}  // namespace

const Kernels kAvx512Kernels = kThisBackend;
