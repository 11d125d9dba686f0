// Scores keys from their bit planes. A lane is one block of 64 tokens, so scales load contiguously.
// Four channels' codes are brought into the four bytes of a lane, where one integer product adds
// them. The weights, which are the query times the scales, are rounded to 8 bits for each block.

// Exchanges the odd fields of Width bits in `low` with the even ones in `high`.
template <int Width>
ACCEL_INLINE void exchange(Words& low, Words& high) {
  constexpr uint32_t kEven = 0xffffffffu / ((1u << Width) + 1);
  const Words first = (low & kEven) | (high << Width & ~kEven);
  high = (low >> Width & kEven) | (high & ~kEven);
  low = first;
}

// fields[byte * Width + r] has, in each channel's byte, the codes of tokens 8 * byte + r,
// 8 * byte + r + Width, and so on.
template <int Width>
ACCEL_INLINE void spread_codes(const ScanGroup& group, const uint8_t* words, Words* fields) {
  Words x[4][Width];
  ACCEL_UNROLL for (int c = 0; c < 4; ++c) {
    ACCEL_UNROLL for (int plane = 0; plane < Width; ++plane) {
      const uint8_t* at = words + group.records[c] + plane * kPlaneBytes;
      x[c][Width - 1 - plane] = plane < group.depths[c] ? load<Words>(at) : Words{};
    }
    if constexpr (Width >= 2) exchange<1>(x[c][0], x[c][1]);
    if constexpr (Width == 4) {
      exchange<1>(x[c][2], x[c][3]);
      exchange<2>(x[c][0], x[c][2]);
      exchange<2>(x[c][1], x[c][3]);
    }
  }
  ACCEL_UNROLL for (int r = 0; r < Width; ++r) {
    exchange<8>(x[0][r], x[1][r]);
    exchange<8>(x[2][r], x[3][r]);
    exchange<16>(x[0][r], x[2][r]);
    exchange<16>(x[1][r], x[3][r]);
    ACCEL_UNROLL for (int byte = 0; byte < 4; ++byte) fields[byte * Width + r] = x[byte][r];
  }
}

struct BlockWeights {
  Words bytes[kMaxScanDim / 4][kScanQueries];
  Vec units[kScanQueries], biases[kScanQueries];
};

void weigh(const ScanPlan& plan, const Vec* scales, const float* query, int q, BlockWeights& out) {
  Vec peaks[4] = {splat(1e-30f)};
  for (int g = 0; g < plan.groups; ++g) {
    ACCEL_UNROLL for (int c = 0; c < 4; ++c) peaks[c] =
        maximum(peaks[c], scales[4 * g + c] * __builtin_fabsf(query[4 * g + c]));
  }
  const Vec peak = maximum(maximum(peaks[0], peaks[1]), maximum(peaks[2], peaks[3]));
  const Vec inverse = 127.f / peak;
  Ints middle{};
  for (int g = 0; g < plan.groups; ++g) {
    Words bytes{};
    ACCEL_UNROLL for (int c = 0; c < 4; ++c) {
      const Vec rounded = scales[4 * g + c] * query[4 * g + c] * inverse + kRounder;
      bytes |= ((Words)rounded & 0xff) << 8 * c;
    }
    out.bytes[g][q] = bytes;
    middle += signed_dot(dot_step(Ints{}, splat_word(&plan.group[g].tops), bytes));
  }
  out.units[q] = peak * (1.f / 127);
  out.biases[q] = to_float(middle) * out.units[q] * -0.5f;
}

template <int Width, int First, int Queries>
ACCEL_INLINE void add_group(const Words* fields, const Words* weights,
                            Ints (&sums)[kScanTokens][Queries]) {
  constexpr uint32_t kMask = 0x01010101u * ((1 << Width) - 1);
  ACCEL_UNROLL for (int t = 0; t < kScanTokens; ++t) {
    const int r = (First + t) % Width;
    const Words codes = fields[r] >> (First + t - r) & kMask;
    ACCEL_UNROLL for (int q = 0; q < Queries; ++q) sums[t][q] =
        dot_step(sums[t][q], codes, weights[q]);
  }
}

// The runs are too many and too short for the hardware's prefetchers. The next segment's lines are
// prefetched a few at a time, since a burst would wait for the first of them.
struct Prefetches {
  const uint8_t* records;
  const int32_t *line, *end;
  int at_once;

  ACCEL_INLINE void issue() {
    for (int i = 0; i < at_once && line < end; ++i) __builtin_prefetch(records + *line++, 0, 2);
  }
};

using Totals = Ints[kScanQueries][32];

// Fills in tokens First to First + kScanTokens of one byte, and the later ones in turn.
template <int First, int Queries>
ACCEL_INLINE void add_up(const ScanPlan& plan, const Words* fields, int byte,
                         const BlockWeights& weights, Totals& totals, Prefetches& ahead) {
  ahead.issue();
  const Words* next = fields;
  for (int g = 0; g < plan.groups;) {
    Ints sums[kScanTokens][Queries] = {};
    const bool is_first = g == 0;
    const int end = lesser(plan.groups, g + kScanRun);
    for (; g < lesser(end, plan.wide); ++g, next += 16)
      add_group<4, First>(next + 4 * byte, weights.bytes[g], sums);
    for (; g < lesser(end, plan.paired); ++g, next += 8)
      add_group<2, First>(next + 2 * byte, weights.bytes[g], sums);
    for (; g < end; ++g, next += 4) add_group<1, First>(next + byte, weights.bytes[g], sums);
    ACCEL_UNROLL for (int t = 0; t < kScanTokens; ++t) {
      ACCEL_UNROLL for (int q = 0; q < Queries; ++q) {
        Ints& total = totals[q][8 * byte + First + t];
        total = kScanRun == kMaxScanDim / 4 || is_first ? signed_dot(sums[t][q])
                                                        : total + signed_dot(sums[t][q]);
      }
    }
  }
  if constexpr (First + kScanTokens < 8)
    add_up<First + kScanTokens, Queries>(plan, fields, byte, weights, totals, ahead);
}

// Candidates are too frequent for a branch on each vector, which would often be mispredicted. So
// the lanes' best tokens are found first, and only those lanes are visited.
ACCEL_INLINE void keep_finds(const ScanPlan& plan, const Ints (&totals)[32], Vec unit, Vec bias,
                             int token, Finds& finds) {
  // A total's low bits hold its token's index.
  Ints best = totals[0] * 32, second = Ints{} + INT32_MIN;
  ACCEL_UNROLL for (int t = 1; t < 32; ++t) {
    const Ints own = totals[t] * 32 + t, beaten = own < best ? own : best;
    second = beaten > second ? beaten : second;
    best = own > best ? own : best;
  }
  Finds own = finds;
  const unsigned first = plan.first, span = plan.last - plan.first;
  auto keep = [&](Vec scores, Ints tokens, unsigned among) ACCEL_ALWAYS {
    for (unsigned lanes = lanes_above(scores, own.threshold) & among; lanes; lanes &= lanes - 1) {
      const int lane = __builtin_ctz(lanes), id = token + lane * kPageTokens + tokens[lane];
      own.scores[own.count] = scores[lane];
      own.ids[own.count] = id;
      own.count += id - first < span;
    }
  };
  const unsigned crowded = lanes_above(to_float(second >> 5) * unit + bias, own.threshold);
  keep(to_float(best >> 5) * unit + bias, best & 31, ~crowded);
  for (int t = 0; crowded && t < 32; ++t)
    keep(to_float(totals[t]) * unit + bias, Ints{} + t, crowded);
  finds.count = own.count;
}

void scan_tile(const ScanPlan& plan, const ScanTile& tile, Finds* finds, void* scratch) {
  Words* fields = static_cast<Words*>(scratch);
  Vec* scales = reinterpret_cast<Vec*>(fields + 4 * kMaxScanDim);
  BlockWeights* weights = reinterpret_cast<BlockWeights*>(scales + kMaxScanDim);
  const int turns = (plan.queries + kScanQueries - 1) / kScanQueries;
  const int steps = kScanBlocks / kLanes * (plan.queries * 3 + turns * 64 / kScanTokens);
  Prefetches ahead{tile.next_records, tile.lines, tile.lines + tile.line_count,
                   (tile.line_count + steps - 1) / steps};
  Totals totals;
  for (int block = tile.block; block < tile.block + kScanBlocks; block += kLanes) {
    for (int c = 0; c < 4 * plan.groups; ++c)
      scales[c] = load_float16(tile.records + plan.group[c / 4].records[c % 4] + 2 * block);
    for (int q = 0; q < plan.queries; ++q) {
      ahead.issue();
      weigh(plan, scales, plan.weights + q * kMaxScanDim, q % kScanQueries,
            weights[q / kScanQueries]);
    }
    for (int half = 0; half < 2; ++half) {
      const uint8_t* words = tile.records + kScaleBytes + half * kPlaneBytes / 2 + 4 * block;
      Words* next = fields;
      int g = 0;
      for (; g < plan.wide; ++g, next += 16) spread_codes<4>(plan.group[g], words, next);
      for (; g < plan.paired; ++g, next += 8) spread_codes<2>(plan.group[g], words, next);
      for (; g < plan.groups; ++g, next += 4) spread_codes<1>(plan.group[g], words, next);
      const int token = tile.origin + block * kPageTokens + 32 * half;
      for (int first = 0; first < plan.queries; first += kScanQueries) {
        const BlockWeights& own = weights[first / kScanQueries];
        with_constant<kScanQueries>(plan.queries - first, [&](auto count) ACCEL_ALWAYS {
          for (int byte = 0; byte < 4; ++byte)
            add_up<0, count.value>(plan, fields, byte, own, totals, ahead);
        });
        for (int q = 0; q < lesser(kScanQueries, plan.queries - first); ++q) {
          ahead.issue();
          keep_finds(plan, totals[q], own.units[q], own.biases[q], token, finds[first + q]);
        }
      }
    }
  }
}

// Attention to the rows `ids`, each of which is a key and then its value.
void attend_chosen(const float* query, const float* rows, ptrdiff_t stride, const int32_t* ids,
                   int count, int dim, float scale, float* weights, float* out) {
  constexpr int kAhead = 6;
  auto row = [&](int index) { return rows + ids[lesser(index, count - 1)] * stride; };
  float peak = -__builtin_inff();
  for (int i = 0; i < count; ++i) {
    for (int c = 0; c < dim; c += 16) __builtin_prefetch(row(i + kAhead) + c);
    dots(query, row(i), 1, 0, dim, weights + i);
    peak = larger(peak, weights[i]);
  }
  const float inverse = 1 / exponentiate(weights, count, peak, scale * kLog2E);
  for (int c = 0; c < dim; ++c) out[c] = 0;
  for (int i = 0; i < count; ++i) {
    for (int c = 0; c < dim; c += 16) __builtin_prefetch(row(i + kAhead) + dim + c);
    const float *values = row(i) + dim, weight = weights[i] * inverse;
    for (int c = 0; c < dim; c += kLanes) store(out + c, load(out + c) + weight * load(values + c));
  }
}
