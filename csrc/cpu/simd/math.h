// Elementwise functions and small products.

// Adding 1.5 * 2^23 leaves the nearest integer in a float's low bits.
constexpr float kRounder = 12582912.f;

ACCEL_INLINE Ints nearest(Vec x) { return (Ints)((Words)(x + kRounder) - (Words)splat(kRounder)); }

// 2^x for x in [-126, 126], by Taylor's series on the fractional part. It is good to about one
// rounding, or else to 8e-4, for weights that end up in 8 bits.
template <bool Precise = true>
ACCEL_INLINE Vec exp2(Vec x) {
  const Vec shifted = x + kRounder, f = x - (shifted - kRounder);
  Vec p = splat(5.5504109e-2f);
  if (Precise) p += ((1.5403530e-4f * f + 1.3333558e-3f) * f + 9.6181291e-3f) * f;
  p = (p * f + 2.4022651e-1f) * f + 6.9314718e-1f;
  return (p * f + 1.f) * (Vec)(((Words)shifted + 127) << 23);
}

ACCEL_INLINE Vec sigmoid(Vec x) {
  const Vec above = maximum(x * -kLog2E, splat(-100.f));
  return 1.f / (1.f + exp2(-maximum(-above, splat(-100.f))));
}

ACCEL_INLINE Vec tanh(Vec x) {
  // Near zero the sigmoid would cancel, and Taylor's series is good to one rounding.
  const Vec s = x * x;
  const Vec series =
      x + x * s * (-1.f / 3 + s * (2.f / 15 + s * (-17.f / 315 + s * (62.f / 2835))));
  const Ints is_large = s > 0.09f;
  return keep(is_large, 2.f * sigmoid(2.f * x) - 1.f) + keep(~is_large, series);
}

void apply_gate(float* gates, const float* ups, int count, int64_t gate) {
  for (int i = 0; i < count; i += kLanes) {
    const Vec x = load(gates + i);
    // GELU's (1 + tanh(u)) / 2 is the sigmoid of 2u.
    const Vec argument = gate == kSilu ? x : 1.5957691216f * (x + 0.044715f * x * x * x);
    store(gates + i, x * sigmoid(argument) * load(ups + i));
  }
}

template <int Vectors>
ACCEL_INLINE void times_columns(const float* x, const float* matrix, int dim, float* out) {
  Vec sums[Vectors] = {};
  for (int row = 0; row < dim; ++row, matrix += dim) {
    // A decode step finds the matrix cold, and columns are too far apart for the prefetchers.
    prefetch_run<Vectors * kLanes * 4>(reinterpret_cast<const uint8_t*>(matrix), 8 * 4 * dim);
    ACCEL_UNROLL for (int v = 0; v < Vectors; ++v) sums[v] += x[row] * load(matrix + v * kLanes);
  }
  ACCEL_UNROLL for (int v = 0; v < Vectors; ++v) store(out + v * kLanes, sums[v]);
}

void times(const float* x, const float* matrix, int dim, float* out) {
  for (int c = 0; c < dim; c += 8 * kLanes) {
    with_constant<8>(lesser(8, (dim - c) / kLanes), [&](auto vectors) {
      times_columns<decltype(vectors)::value>(x, matrix + c, dim, out + c);
    });
  }
}

void times_transposed(const float* x, const float* matrix, int dim, float* out) {
  for (int row = 0; row < dim; ++row) {
    Vec sum = {};
    for (int c = 0; c < dim; c += kLanes) sum += load(x + c) * load(matrix + row * dim + c);
    out[row] = lane_sum(sum);
  }
}
