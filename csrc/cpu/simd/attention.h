// One page's step of the online softmax, with the scales folded out of the products:
// a stored row is scale * (code - half) + centre, where centre is zero without an offset.

constexpr int kTokenVectors = kPageTokens / kLanes;
constexpr float kMinusInfinity = -__builtin_inff();
// Weights below 2^-80 of the peak count as zero, which keeps slow denormals out of the products.
constexpr float kLowestLogit = -80.f;
// The share of a page's weight that rounding to 8 bits may lose before the tail gets its own pass.
constexpr float kTolerableLoss = 0.02f;

void round_query(QueryRow& row, int dim) {
  Vec peaks = {}, total = {}, code_total = {};
  for (int c = 0; c < dim; c += kLanes) {
    const Vec query = load(row.query + c);
    peaks = maximum(peaks, maximum(query, -query));
    total += query;
  }
  const float peak = lane_max(peaks), inverse = peak > 1e-30f ? 127 / peak : 0;
  for (int c = 0; c < dim; c += kLanes) {
    const Ints codes = nearest(load(row.query + c) * inverse);
    store_low_bytes(row.codes + c, codes);
    code_total += to_float(codes);
  }
  row.query_total = lane_sum(total);
  row.code_total = lane_sum(code_total);
  // Rounding would hide a NaN in the query; this passes it on to the logits.
  row.step = peak / 127 + 0 * row.query_total;
}

// The scales that follow a page's codes.
template <int Bits>
struct Scales {
  static constexpr float kHalf = ((1 << lesser(Bits, 8)) - 1) / 2.f;
  const uint8_t* first;
  bool affine;

  Scales(const uint8_t* page, int dim, const Codec& codec, ptrdiff_t ahead)
      : first(page + kPageTokens * dim * Bits / 8), affine(codec.affine) {
    if (Bits > 8) return;
    prefetch_run<2 * kPageTokens>(first, ahead);
    if (affine) prefetch_run<2 * kPageTokens>(first + 2 * kPageTokens, ahead);
  }
  Vec scale(int slot) const { return load_bfloat16(first + 2 * slot); }
  Vec centre(int slot) const { return load_bfloat16(first + 2 * (kPageTokens + slot)) + kHalf * scale(slot); }
};

template <int Bits, int Rows>
void page_logits(const QueryRow* rows, int dim, const Tile& tile, TokenFloats* logits) {
  const Scales<Bits> scales(tile.keys, dim, tile.key_codec, tile.keys_ahead);
  if constexpr (Bits >= 8) {
    wide_scores<Bits, Rows>(rows, dim, tile, logits);
  } else {
    narrow_scores<Bits, Rows>(rows, dim, tile, logits);
  }
  for (int r = 0; Bits <= 8 && r < Rows; ++r) {
    const float step = Bits == 8 ? 1 : rows[r].step, total = rows[r].query_total;
    const float excess = scales.kHalf * (Bits == 8 ? total : rows[r].code_total);
    ACCEL_UNROLL for (int slot = 0; slot < kPageTokens; slot += kLanes) {
      Vec logit = (load(logits[r] + slot) - excess) * (scales.scale(slot) * step);
      if (scales.affine) logit += scales.centre(slot) * total;
      store(logits[r] + slot, logit);
    }
  }
}

// Turns a row's logits into weights relative to its running peak, zero outside [from, to).
ACCEL_INLINE void softmax_step(QueryRow& row, int dim, int from, int to, float* logits) {
  Vec values[kTokenVectors];
  ACCEL_UNROLL for (int v = 0; v < kTokenVectors; ++v) values[v] = load(logits + v * kLanes);
  if (from > 0 || to < kPageTokens) {
    ACCEL_UNROLL for (int v = 0; v < kTokenVectors; ++v) {
      const Ints slots = lane_index() + v * kLanes, hidden = (slots < from) | (slots >= to);
      values[v] = keep(~hidden, values[v]) + keep(hidden, splat(kMinusInfinity));
    }
  }
  Vec peaks = values[0];
  ACCEL_UNROLL for (int v = 1; v < kTokenVectors; ++v) peaks = maximum(peaks, values[v]);
  if (any_above(peaks, row.peak)) {
    const float peak = lane_max(peaks);
    const Vec fall = splat(row.peak - peak), factor = keep(fall >= kLowestLogit, exp2(fall));
    for (int c = 0; c < dim; c += kLanes) store(row.sum + c, load(row.sum + c) * factor);
    store(row.mass, load(row.mass) * factor);
    store(row.shift, load(row.shift) * factor);
    row.peak = peak;
  }
  const float peak = from < to ? row.peak : 0;
  Vec mass = load(row.mass);
  ACCEL_UNROLL for (int v = 0; v < kTokenVectors; ++v) {
    const Vec fall = values[v] - peak, weight = keep(~(fall < kLowestLogit), exp2(fall));
    store(logits + v * kLanes, weight);
    mass += weight;
  }
  store(row.mass, mass);
}

// Rounds weights to 8 bits of their largest and returns that unit. Adds to `total` what the bytes
// stand for, and to `excess` how far the loss is beyond what is tolerable.
ACCEL_INLINE float round_weights(const float* weights, uint8_t* bytes, Vec& total, Vec& excess) {
  Vec peaks = load(weights);
  ACCEL_UNROLL for (int v = 1; v < kTokenVectors; ++v) peaks = maximum(peaks, load(weights + v * kLanes));
  const float peak = lane_max(peaks), inverse = peak > 1e-35f ? 255 / peak : 0;
  Vec wanted = {};
  Words kept = {};
  ACCEL_UNROLL for (int slot = 0; slot < kPageTokens; slot += kLanes) {
    const Vec level = load(weights + slot) * inverse;
    const Ints codes = nearest(level);
    store_low_bytes(bytes + slot, codes);
    wanted += level;
    kept += (Words)codes;
  }
  const float unit = peak * (1 / 255.f);
  total += to_float((Ints)kept) * unit;
  excess += wanted * (1 - kTolerableLoss) - to_float((Ints)kept);
  return unit;
}

template <int Bits, int Rows>
void page_values(QueryRow* rows, int dim, const Tile& tile, TokenFloats* weights, int from, int to) {
  const Scales<Bits> scales(tile.values, dim, tile.value_codec, tile.values_ahead);
  alignas(64) TokenBytes bytes[Rows];
  float units[Rows];
  for (int r = 0; Bits <= 8 && r < Rows; ++r) {
    Vec shift = load(rows[r].shift), total = {};
    ACCEL_UNROLL for (int slot = 0; slot < kPageTokens; slot += kLanes) {
      // An unwritten slot has weight zero, but its scale may be NaN.
      const Vec weight = load(weights[r] + slot);
      const Ints counts = weight != 0;
      const Vec scaled = keep(counts, weight * scales.scale(slot));
      if (scales.affine) shift += keep(counts, weight * scales.centre(slot));
      if (Bits == 8) total += scaled;
      store(weights[r] + slot, scaled);
    }
    if constexpr (Bits < 8) {
      Vec excess = {};
      units[r] = round_weights(weights[r], bytes[r], total, excess);
      if (lane_sum(excess) > 0) {
        // A flat tail beside one large weight rounds to zero, so it gets a unit of its own.
        alignas(64) TokenBytes tail_bytes;
        for (int slot = 0; slot < kPageTokens; ++slot) weights[r][slot] *= bytes[r][slot] == 0;
        const float tail_unit = round_weights(weights[r], tail_bytes, total, excess);
        narrow_values<Bits, 1>(rows + r, dim, tile, &tail_bytes, &tail_unit);
      }
    }
    store(rows[r].shift, shift - scales.kHalf * total);
  }
  if constexpr (Bits >= 8) {
    wide_values<Bits, Rows>(rows, dim, tile, weights, from, to);
  } else {
    narrow_values<Bits, Rows>(rows, dim, tile, bytes, units);
  }
}

template <class Body>
ACCEL_INLINE void with_width(const Codec& codec, Body body) {
  switch (codec.bits) {
    case 2: return body(Constant<2>{});
    case 4: return body(Constant<4>{});
    case 8: return body(Constant<8>{});
    case 16: return body(Constant<16>{});
    default: return body(Constant<32>{});
  }
}

template <int Rows>
void attend_rows(QueryRow* rows, int dim, const Tile& tile) {
  const int from = greater(rows[0].from - tile.origin, 0);
  const int to = lesser(rows[Rows - 1].to - tile.origin, kPageTokens);
  if (from >= to) return;
  alignas(64) TokenFloats weights[Rows];
  with_width(tile.key_codec, [&](auto bits) { page_logits<decltype(bits)::value, Rows>(rows, dim, tile, weights); });
  for (int r = 0; r < Rows; ++r) {
    softmax_step(rows[r], dim, greater(rows[r].from - tile.origin, 0),
                 lesser(rows[r].to - tile.origin, kPageTokens), weights[r]);
  }
  with_width(tile.value_codec, [&](auto bits) {
    page_values<decltype(bits)::value, Rows>(rows, dim, tile, weights, from, to);
  });
}

void attend_tile(QueryRow* rows, int count, int dim, const Tile& page) {
  Tile tile = page;
  for (int rounds = (count + kPageRows - 1) / kPageRows; rounds > 0; --rounds) {
    const int height = rounds == 1 ? count : (count + rounds - 1) / rounds;
    with_constant<kPageRows>(height, [&](auto n) { attend_rows<decltype(n)::value>(rows, dim, tile); });
    rows += height;
    count -= height;
    tile.keys_ahead = tile.values_ahead = 0;
  }
}
