// Elementwise functions and small products.

// Adding 1.5 * 2^23 leaves the nearest integer in a float's low bits.
constexpr float kRounder = 12582912.f;

ACCEL_INLINE Ints nearest(Vec x) { return (Ints)((Words)(x + kRounder) - (Words)splat(kRounder)); }

// 2^x for x in [-126, 126], to about one rounding: Taylor's series on the fractional part.
ACCEL_INLINE Vec exp2(Vec x) {
  const Vec shifted = x + kRounder, f = x - (shifted - kRounder);
  Vec p = splat(1.5403530e-4f);
  p = p * f + 1.3333558e-3f;
  p = p * f + 9.6181291e-3f;
  p = p * f + 5.5504109e-2f;
  p = p * f + 2.4022651e-1f;
  p = p * f + 6.9314718e-1f;
  return (p * f + 1.f) * (Vec)(((Words)shifted + 127) << 23);
}

ACCEL_INLINE Vec sigmoid(Vec x) {
  const Vec above = maximum(x * -kLog2E, splat(-100.f));
  return 1.f / (1.f + exp2(-maximum(-above, splat(-100.f))));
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
  Vec even[Vectors] = {}, odd[Vectors] = {};
  for (int row = 0; row < dim; row += 2) {
    ACCEL_UNROLL for (int v = 0; v < Vectors; ++v) {
      even[v] += x[row] * load(matrix + row * dim + v * kLanes);
      odd[v] += x[row + 1] * load(matrix + (row + 1) * dim + v * kLanes);
    }
  }
  ACCEL_UNROLL for (int v = 0; v < Vectors; ++v) store(out + v * kLanes, even[v] + odd[v]);
}

void times(const float* x, const float* matrix, int dim, float* out) {
  int c = 0;
  for (; c + 4 * kLanes <= dim; c += 4 * kLanes) times_columns<4>(x, matrix + c, dim, out + c);
  for (; c < dim; c += kLanes) times_columns<1>(x, matrix + c, dim, out + c);
}

void times_transposed(const float* x, const float* matrix, int dim, float* out) {
  for (int row = 0; row < dim; ++row) {
    Vec sum = {};
    for (int c = 0; c < dim; c += kLanes) sum += load(x + c) * load(matrix + row * dim + c);
    out[row] = lane_sum(sum);
  }
}
