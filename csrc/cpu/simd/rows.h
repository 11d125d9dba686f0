// Products of one query with plain float32 rows, for a drafter's short context and vocabulary.

void dots(const float* query, const float* rows, int count, ptrdiff_t stride, int dim, float* out) {
  const int whole = dim / kLanes * kLanes;
  for (int row = 0; row < count; ++row, rows += stride) {
    Vec sum = {};
    for (int c = 0; c < whole; c += kLanes) sum += load(query + c) * load(rows + c);
    out[row] = lane_sum(sum);
    for (int c = whole; c < dim; ++c) out[row] += query[c] * rows[c];
  }
}

float exponentiate(float* x, int count, float peak, float scale) {
  Vec mass = {};
  for (int i = 0; i < count; i += kLanes) {
    const Vec power = exp2(maximum(splat(-126.f), (load(x + i) - peak) * scale));
    store(x + i, power);
    mass += keep(lane_index() < count - i, power);
  }
  return lane_sum(mass);
}

void attend_rows(const float* query, const float* keys, const float* values, int count,
                 ptrdiff_t stride, int dim, float* weights, float* out) {
  dots(query, keys, count, stride, dim, weights);
  float peak = weights[0];
  for (int key = 1; key < count; ++key) peak = larger(peak, weights[key]);
  const float inverse = 1 / exponentiate(weights, count, peak, kLog2E / __builtin_sqrtf(dim));
  for (int c = 0; c < dim; c += 8 * kLanes) {
    with_constant<8>(lesser(8, (dim - c) / kLanes), [&](auto vectors) {
      constexpr int kVectors = decltype(vectors)::value;
      Vec sums[kVectors] = {};
      for (int key = 0; key < count; ++key) {
        ACCEL_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] +=
            weights[key] * load(values + key * stride + c + v * kLanes);
      }
      ACCEL_UNROLL for (int v = 0; v < kVectors; ++v)
          store(out + c + v * kLanes, sums[v] * inverse);
    });
  }
}
