// One page's step of the online softmax, with the scales folded out of the products:
// a stored row is scale * (code - half) + centre, where centre is zero without an offset.

constexpr float kMinusInfinity = -__builtin_inff();
// Weights below 2^-80 of the peak count as zero, which keeps slow denormals out of the products.
constexpr float kLowestLogit = -80.f;
// The share by which rounding may change a page's weight before its tail gets a pass of its own.
constexpr float kTolerableBias = 0.02f;
constexpr int kTailCodes = 16;

void round_query(QueryRow& row, int dim) {
  Vec peaks = {}, above = {}, below = {};
  for (int c = 0; c < dim; c += kLanes) {
    const Vec query = load(row.query + c);
    peaks = maximum(peaks, maximum(query, -query));
    above += maximum(query, Vec{});
    below += maximum(-query, Vec{});
  }
  // A signed 16-bit sum takes half of the channels, times codes up to 15.
  float step = lane_max(peaks) / 127;
  const Ints half = (lane_index() & 2) == 0;
  const Vec parts[] = {keep(half, above), keep(~half, above), keep(half, below),
                       keep(~half, below)};
  for (const Vec part : parts) step = larger(step, lane_sum(part) / (32767 / 15 - dim / 4));
  const float inverse = step > 1e-32f ? 1 / step : 0;
  Vec total = {}, code_total = {}, squares = {}, products = {};
  for (int c = 0; c < dim; c += kLanes) {
    const Vec query = load(row.query + c), level = query * inverse;
    const Ints codes = nearest(level);
    for (int lane = 0; lane < kLanes; ++lane) row.codes[c + lane] = codes[lane];
    total += query;
    code_total += to_float(codes);
    squares += level * level;
    products += level * to_float(codes);
  }
  row.query_total = lane_sum(total);
  row.code_total = lane_sum(code_total);
  // This step preserves the query's dot product with itself, and propagates NaN to the logits.
  row.step = step * lane_sum(squares) / larger(lane_sum(products), 1);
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
  Vec centre(int slot) const {
    return load_bfloat16(first + 2 * (kPageTokens + slot)) + kHalf * scale(slot);
  }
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
      store(logits[r] + slot, (load(logits[r] + slot) - excess) * (scales.scale(slot) * step));
    }
    if (!scales.affine) continue;
    // Hides the product above. Which of two is fused into their sum would depend on `Rows`, and a
    // token's result on the width of its block.
    asm volatile("" : "+r"(logits));
    ACCEL_UNROLL for (int slot = 0; slot < kPageTokens; slot += kLanes) {
      store(logits[r] + slot, load(logits[r] + slot) + scales.centre(slot) * total);
    }
  }
}

ACCEL_INLINE void add_drift(const QueryRow& row, const DriftLine& line, float* logits) {
  const float first = row.drift_logits[line.steps[0]], second = row.drift_logits[line.steps[1]];
  const float rise = second - first, turn = row.drift_logits[line.steps[2]] - second - rise;
  const bool bends = line.share + (kPageTokens - 1) * line.slope > 1;
  ACCEL_UNROLL for (int slot = 0; slot < kPageTokens; slot += kLanes) {
    const Vec share = line.share + to_float(lane_index() + slot) * line.slope;
    Vec drift = first + share * rise;
    if (bends) drift += maximum(share - 1.f, Vec{}) * turn;
    store(logits + slot, load(logits + slot) + drift);
  }
}

void cap_logits(const QueryRow& row, float cap, float* logits) {
  for (int slot = 0; slot < kPageTokens; slot += kLanes)
    store(logits + slot, cap * tanh((load(logits + slot) + row.centre_logit) * (1 / cap)));
}

// Masks a row's logits outside [from, to), and updates its running peak from the rest.
ACCEL_INLINE void raise_peak(QueryRow& row, int dim, int from, int to, float* logits) {
  if (from > 0 || to < kPageTokens) {
    for (int slot = 0; slot < kPageTokens; slot += kLanes) {
      const Ints slots = lane_index() + slot, hidden = (slots < from) | (slots >= to);
      store(logits + slot,
            keep(~hidden, load(logits + slot)) + keep(hidden, splat(kMinusInfinity)));
    }
  }
  Vec peaks = load(logits);
  ACCEL_UNROLL for (int slot = kLanes; slot < kPageTokens; slot += kLanes) peaks =
      maximum(peaks, load(logits + slot));
  if (__builtin_expect(lanes_above(peaks, row.peak), 0)) {
    const float peak = lane_max(peaks);
    const Vec fall = splat(row.peak - peak), factor = keep(fall >= kLowestLogit, exp2(fall));
    for (int c = 0; c < dim; c += kLanes) store(row.sum + c, load(row.sum + c) * factor);
    store(row.mass, load(row.mass) * factor);
    row.shift *= factor[0];
    row.peak = peak;
  }
}

// Turns a row's logits into weights relative to its running peak.
template <bool Precise>
ACCEL_INLINE void exponentiate(QueryRow& row, float* logits) {
  const float peak = row.peak > kMinusInfinity ? row.peak : 0;
  Vec mass = load(row.mass);
  ACCEL_UNROLL for (int slot = 0; slot < kPageTokens; slot += kLanes) {
    const Vec fall = load(logits + slot) - peak;
    const Vec weight = keep(~(fall < kLowestLogit), exp2<Precise>(fall));
    store(logits + slot, weight);
    mass += weight;
  }
  store(row.mass, mass);
}

// One row's weights on a page, in 8 bits.
template <int Bits>
struct Rounding {
  float total, unit, rounded_total;

  ACCEL_INLINE void choose_unit(const float* weights) {
    Vec peaks = load(weights), sum = peaks;
    ACCEL_UNROLL for (int slot = kLanes; slot < kPageTokens; slot += kLanes) {
      peaks = maximum(peaks, load(weights + slot));
      sum += load(weights + slot);
    }
    total = lane_sum(sum);
    // The bytes times the largest code must fit an unsigned 16-bit sum.
    constexpr float kMostUnits = 65535 / ((1 << Bits) - 1) - kPageTokens / 2;
    unit = larger(larger(lane_max(peaks) * (1 / 255.f), total * (1 / kMostUnits)), 1e-37f);
  }

  ACCEL_INLINE void round(const float* weights, uint8_t* bytes) {
    const float inverse = 1 / unit;
    Words sum = {};
    ACCEL_UNROLL for (int slot = 0; slot < kPageTokens; slot += 4 * kLanes) {
      Ints codes[4];
      ACCEL_UNROLL for (int v = 0; v < 4; ++v) {
        codes[v] = nearest(load(weights + slot + v * kLanes) * inverse);
        sum += (Words)codes[v];
      }
      store_bytes(bytes + slot, codes);
    }
    rounded_total = lane_sum(to_float((Ints)sum)) * unit;
  }

  bool is_biased() const { return __builtin_fabsf(rounded_total - total) > kTolerableBias * total; }
};

// Beside one large weight, a flat tail rounds all one way. It is added here with its own scale,
// and taken out of `weights`, whose `bytes` tell where it is.
template <int Bits>
__attribute__((noinline)) void add_tail(QueryRow& row, int dim, const Tile& tile, float* weights,
                                        const uint8_t* bytes) {
  alignas(64) TokenFloats tail;
  alignas(64) TokenBytes tail_bytes;
  for (int slot = 0; slot < kPageTokens; ++slot) {
    tail[slot] = weights[slot] * (bytes[slot] < kTailCodes);
    weights[slot] -= tail[slot];
  }
  Rounding<Bits> rounding;
  rounding.choose_unit(tail);
  rounding.round(tail, tail_bytes);
  narrow_values<Bits, 1>(&row, dim, tile, &tail_bytes, &rounding.unit);
  row.shift -= Scales<Bits>::kHalf * rounding.rounded_total;
}

template <int Bits, int Rows>
ACCEL_INLINE void fold_scales(QueryRow* rows, const Scales<Bits>& scales, TokenFloats* weights,
                              int from, int to) {
  Vec centres[Rows] = {};
  ACCEL_UNROLL for (int slot = 0; slot < kPageTokens; slot += kLanes) {
    // An unwritten slot has weight zero, but its scale may be NaN.
    const Ints written = (lane_index() >= from - slot) & (lane_index() < to - slot);
    const bool is_whole = to - from == kPageTokens;
    const Vec scale = is_whole ? scales.scale(slot) : keep(written, scales.scale(slot));
    if (scales.affine) {
      const Vec centre = keep(written, scales.centre(slot));
      ACCEL_UNROLL for (int r = 0; r < Rows; ++r) centres[r] += load(weights[r] + slot) * centre;
    }
    ACCEL_UNROLL for (int r = 0; r < Rows; ++r)
        store(weights[r] + slot, load(weights[r] + slot) * scale);
  }
  for (int r = 0; scales.affine && r < Rows; ++r) rows[r].shift += lane_sum(centres[r]);
}

template <int Bits, int Rows>
void page_values(QueryRow* rows, int dim, const Tile& tile, TokenFloats* weights, int from,
                 int to) {
  const Scales<Bits> scales(tile.values, dim, tile.value_codec, tile.values_ahead);
  if constexpr (Bits <= 8) fold_scales<Bits, Rows>(rows, scales, weights, from, to);
  if constexpr (Bits >= 8) {
    for (int r = 0; Bits == 8 && r < Rows; ++r) {
      Vec total = {};
      ACCEL_UNROLL for (int slot = 0; slot < kPageTokens; slot += kLanes) total +=
          load(weights[r] + slot);
      rows[r].shift -= scales.kHalf * lane_sum(total);
    }
    wide_values<Bits, Rows>(rows, dim, tile, weights, from, to);
  } else {
    alignas(64) TokenBytes bytes[Rows];
    Rounding<Bits> roundings[Rows];
    float units[Rows];
    // Each stage takes all rows, so that their chains of reductions overlap.
    for (int r = 0; r < Rows; ++r) roundings[r].choose_unit(weights[r]);
    for (int r = 0; r < Rows; ++r) roundings[r].round(weights[r], bytes[r]);
    for (int r = 0; r < Rows; ++r) {
      if (__builtin_expect(roundings[r].is_biased(), 0)) {
        add_tail<Bits>(rows[r], dim, tile, weights[r], bytes[r]);
        roundings[r].round(weights[r], bytes[r]);
      }
      rows[r].shift -= scales.kHalf * roundings[r].rounded_total;
      units[r] = roundings[r].unit;
    }
    narrow_values<Bits, Rows>(rows, dim, tile, bytes, units);
  }
}

template <class Body>
ACCEL_INLINE void with_width(const Codec& codec, Body body) {
  switch (codec.bits) {
    case 2:
      return body(Constant<2>{});
    case 4:
      return body(Constant<4>{});
    case 8:
      return body(Constant<8>{});
    case 16:
      return body(Constant<16>{});
    default:
      return body(Constant<32>{});
  }
}

template <int Rows>
void attend_rows(QueryRow* rows, const Tile& tile) {
  int from = rows[0].from, to = rows[0].to;
  for (int r = 1; r < Rows; ++r) from = lesser(from, rows[r].from), to = greater(to, rows[r].to);
  from = greater(from - tile.origin, 0), to = lesser(to - tile.origin, kPageTokens);
  if (from >= to) return;
  alignas(64) TokenFloats weights[Rows];
  with_width(tile.key_codec, [&](auto bits) {
    page_logits<decltype(bits)::value, Rows>(rows, tile.key_dim, tile, weights);
  });
  for (int r = 0; r < Rows; ++r) {
    if (tile.drift.slope) add_drift(rows[r], tile.drift, weights[r]);
    if (tile.softcap) cap_logits(rows[r], tile.softcap, weights[r]);
    raise_peak(rows[r], tile.value_dim, greater(rows[r].from - tile.origin, 0),
               lesser(rows[r].to - tile.origin, kPageTokens), weights[r]);
  }
  with_width(tile.value_codec, [&](auto bits) {
    constexpr int kBits = decltype(bits)::value;
    for (int r = 0; r < Rows; ++r) exponentiate<(kBits >= 8)>(rows[r], weights[r]);
    page_values<kBits, Rows>(rows, tile.value_dim, tile, weights, from, to);
  });
}

void attend_tile(QueryRow* rows, int count, const Tile& page) {
  Tile tile = page;
  for (int rounds = (count + kPageRows - 1) / kPageRows; rounds > 0; --rounds) {
    const int height = rounds == 1 ? count : (count + rounds - 1) / rounds;
    with_constant<kPageRows>(height, [&](auto n) { attend_rows<decltype(n)::value>(rows, tile); });
    rows += height;
    count -= height;
    tile.keys_ahead = tile.values_ahead = 0;
  }
}
