// Any little-endian CPU: four lanes, which compilers map to SSE2 or NEON.
#include "../kernels.h"

namespace {

constexpr int kLanes = 4;
constexpr int kLinearSums = 8, kPackedRows = 2;
constexpr int kByteRows = 2, kByteVectors = 1, kFewRows = 0;
constexpr bool kHasWideDots = false;  // whether `dot_step` sums in 32 bits
constexpr int kPageRows = 4, kPageVectors = 2;
constexpr int kScanTokens = 2, kScanRun = 8;  // groups whose sums fit 16 bits

#include "../simd/vector.h"

typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));

ACCEL_INLINE Vec maximum(Vec a, Vec b) { return (Vec)(((a > b) & (Ints)a) | (~(a > b) & (Ints)b)); }
ACCEL_INLINE float lane_sum(Vec x) { return (x[0] + x[2]) + (x[1] + x[3]); }

ACCEL_INLINE float lane_max(Vec x) {
  const Vec pairs = maximum(x, Vec{x[2], x[3], x[0], x[1]});
  return pairs[0] > pairs[1] ? pairs[0] : pairs[1];
}

ACCEL_INLINE unsigned lanes_above(Vec x, float limit) {
  const Ints bits = (x > limit) & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
}

ACCEL_INLINE Words load_uint16(const void* from) {
  typedef uint16_t Four __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<Four>(from), Words);
}

ACCEL_INLINE Words load_uint8(const void* from) {
  const uint8_t* bytes = static_cast<const uint8_t*>(from);
  return Words{bytes[0], bytes[1], bytes[2], bytes[3]};
}

ACCEL_INLINE Vec load_float16(const void* from) {
  // In float32's bit positions the exponent is 112 too low, for subnormal numbers too.
  const Words half = load_uint16(from), size = half & 0x7fff;
  const Words not_finite = (Words)((Ints)size >= 0x7c00) & 0x7f800000;
  return (Vec)((Words)((Vec)(size << 13) * 0x1p112f) | not_finite | (half & 0x8000) << 16);
}

ACCEL_INLINE void store_bytes(uint8_t* to, const Ints (&x)[4]) {
  for (int i = 0; i < 4 * kLanes; ++i) to[i] = x[i / kLanes][i % kLanes];
}

ACCEL_INLINE Words to_int8(const Ints (&x)[4]) {
  uint8_t bytes[4 * kLanes];
  store_bytes(bytes, x);
  return load<Words>(bytes);
}

// A lane holds two 16-bit sums, each gaining two products a step.
ACCEL_INLINE Ints dot_step(Ints sums, Words unsigned_bytes, Words signed_bytes) {
  const HalfWords a = (HalfWords)unsigned_bytes, b = (HalfWords)signed_bytes;
  const HalfWords low = (HalfWords)((Shorts)(b << 8) >> 8), high = (HalfWords)((Shorts)b >> 8);
  return (Ints)((HalfWords)sums + (a & 0xff) * low + (a >> 8) * high);
}

// A lane's sum gains the products of two pairs of 16-bit numbers.
ACCEL_INLINE Ints pair_step(Ints sums, Words a, Words b) {
  return sums + ((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16) +
         ((Ints)a >> 16) * ((Ints)b >> 16);
}

ACCEL_INLINE Ints dot_start(Words a, Words b) { return dot_step(Ints{}, a, b); }

// Every run of 16 bytes gets these 16.
ACCEL_INLINE Words splat_run(const void* from) { return load<Words>(from); }

// Each byte of `places`, which is below 16, picks a byte of its own run.
ACCEL_INLINE Words shuffle_bytes(Words runs, Words places) {
  uint8_t table[16], bytes[16];
  store(table, runs), store(bytes, places);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load<Words>(bytes);
}

template <class Halves>
ACCEL_INLINE Halves load_int8(const void* from) {
  typedef int8_t Four __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load<Four>(from), Halves);
}

ACCEL_INLINE Ints signed_dot(Ints sums) { return ((Ints)((Words)sums << 16) >> 16) + (sums >> 16); }
ACCEL_INLINE Ints unsigned_dot(Ints sums) {
  return (Ints)(((Words)sums & 0xffff) + ((Words)sums >> 16));
}

#include "../simd/all.h"

}  // namespace

const Kernels kPortableKernels = kThisBackend;
