// The Hadamard transform of quant/kernels/rotation.py.

// Sums and differences of the lanes that are `Span` apart, and then of those further apart.
template <int Span = 1, int... Lane>
ACCEL_INLINE Vec butterflies(Vec x, std::integer_sequence<int, Lane...> lanes) {
  const Vec mixed = x * Vec{(Lane & Span ? -1.f : 1.f)...} + pick<(Lane ^ Span)...>(x, x);
  if constexpr (2 * Span < kLanes) return butterflies<2 * Span>(mixed, lanes);
  return mixed;
}

void mix(float* x, int count, const float* before, const float* after) {
  constexpr int kVectors = kRotationBlock / kLanes;
  const float gain = 1 / __builtin_sqrtf(kRotationBlock);
  for (int first = 0; first < count; first += kRotationBlock) {
    Vec block[kVectors];
    ACCEL_UNROLL for (int v = 0, c = first; v < kVectors; ++v, c += kLanes) {
      block[v] = butterflies(before ? load(x + c) * load(before + c) : load(x + c), Lanes{});
    }
    ACCEL_UNROLL for (int span = 1; span < kVectors; span *= 2) {
      ACCEL_UNROLL for (int v = 0; v < kVectors; ++v) {
        if (v & span) continue;
        const Vec low = block[v], high = block[v + span];
        block[v] = low + high, block[v + span] = low - high;
      }
    }
    ACCEL_UNROLL for (int v = 0, c = first; v < kVectors; ++v, c += kLanes) {
      store(x + c, after ? block[v] * gain * load(after + c) : block[v] * gain);
    }
  }
}
