// Products of a few query rows with one page. They see raw codes: scales are applied outside,
// once per token. Pages of 8 bits and more are widened to float32. Pages of 4 and 2 bits meet
// 8-bit queries and weights in integer products, where each 32-bit lane sums four channels of
// one key, or four tokens of one value channel, so that no sum crosses lanes.

using TokenFloats = float[kPageTokens];
using TokenBytes = uint8_t[kPageTokens];

ACCEL_INLINE Vec load_bfloat16(const void* from) { return (Vec)(load_uint16(from) << 16); }

template <int Bits>
ACCEL_INLINE Vec load_wide(const uint8_t* page, int index) {
  if constexpr (Bits == 32) return load(page + 4 * index);
  if constexpr (Bits == 16) return load_bfloat16(page + 2 * index);
  return to_float((Ints)load_uint8(page + index));
}

template <int Bits>
ACCEL_INLINE Words field_of(Words bytes, int field) {
  return (bytes >> field * Bits) & (0x01010101u * ((1 << Bits) - 1));
}

template <int Bytes>
ACCEL_INLINE void prefetch_run(const uint8_t* at, ptrdiff_t ahead) {
  ACCEL_UNROLL for (int line = 0; line < Bytes; line += 64) prefetch(at + line, ahead);
}

template <int Bits, int Rows>
void wide_scores(const QueryRow* rows, int dim, const Tile& tile, TokenFloats* scores) {
  const uint8_t* page = tile.keys;
  const ptrdiff_t ahead = tile.keys_ahead;
  for (int first = 0; first < kPageTokens; first += kPageVectors * kLanes) {
    Vec sums[Rows][kPageVectors] = {};
    for (int c = 0; c < dim; ++c) {
      const int index = c * kPageTokens + first;
      prefetch_run<kPageVectors * kLanes * Bits / 8>(page + index * (Bits / 8), ahead);
      Vec keys[kPageVectors];
      ACCEL_UNROLL for (int v = 0; v < kPageVectors; ++v) keys[v] = load_wide<Bits>(page, index + v * kLanes);
      ACCEL_UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec query = splat(rows[r].query[c]);
        ACCEL_UNROLL for (int v = 0; v < kPageVectors; ++v) sums[r][v] += query * keys[v];
      }
    }
    ACCEL_UNROLL for (int r = 0; r < Rows; ++r) {
      ACCEL_UNROLL for (int v = 0; v < kPageVectors; ++v) store(scores[r] + first + v * kLanes, sums[r][v]);
    }
  }
}

template <int Bits, int Rows>
void narrow_scores(const QueryRow* rows, int dim, const Tile& tile, TokenFloats* scores) {
  constexpr int kFields = 8 / Bits;
  constexpr int kWordsPerSum = dot_steps(32767, 127 * ((1 << Bits) - 1)) / kFields;
  const int words = dim / (4 * kFields);
  const ptrdiff_t ahead = tile.keys_ahead;
  for (int first = 0; first < kPageTokens; first += kPageVectors * kLanes) {
    for (int begin = 0; begin < words; begin += kWordsPerSum) {
      Ints sums[Rows][kPageVectors] = {};
      const int end = lesser(words, begin + kWordsPerSum);
      _Pragma("GCC unroll 1") for (int word = begin; word < end; ++word) {
        const uint8_t* at = tile.keys + (word * kPageTokens + first) * 4;
        prefetch_run<kPageVectors * kLanes * 4>(at, ahead);
        ACCEL_UNROLL for (int field = 0; field < kFields; ++field) {
          Words keys[kPageVectors];
          ACCEL_UNROLL for (int v = 0; v < kPageVectors; ++v) {
            keys[v] = field_of<Bits>(load<Words>(at + v * kLanes * 4), field);
          }
          ACCEL_UNROLL for (int r = 0; r < Rows; ++r) {
            const Words query = splat_word(rows[r].codes + (word * kFields + field) * 4);
            ACCEL_UNROLL for (int v = 0; v < kPageVectors; ++v) sums[r][v] = dot_step(sums[r][v], keys[v], query);
          }
        }
      }
      ACCEL_UNROLL for (int r = 0; r < Rows; ++r) {
        ACCEL_UNROLL for (int v = 0; v < kPageVectors; ++v) {
          float* score = scores[r] + first + v * kLanes;
          const Vec sum = to_float(signed_dot(sums[r][v]));
          store(score, begin ? load(score) + sum : sum);
        }
      }
    }
  }
}

// Reads only the slots in [from, to): any other may hold NaN, which a zero weight would not hide.
template <int Bits, int Rows, int Vectors>
ACCEL_INLINE void wide_channels(QueryRow* rows, int dim, const Tile& tile, const TokenFloats* weights,
                                int from, int to, int channel) {
  const uint8_t* page = tile.values;
  const ptrdiff_t ahead = tile.values_ahead;
  Vec sums[Rows][Vectors] = {};
  for (int slot = from; slot < to; ++slot) {
    const int index = slot * dim + channel;
    prefetch_run<Vectors * kLanes * Bits / 8>(page + index * (Bits / 8), ahead);
    Vec values[Vectors];
    ACCEL_UNROLL for (int v = 0; v < Vectors; ++v) values[v] = load_wide<Bits>(page, index + v * kLanes);
    ACCEL_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec weight = splat(weights[r][slot]);
      ACCEL_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] += weight * values[v];
    }
  }
  ACCEL_UNROLL for (int r = 0; r < Rows; ++r) {
    ACCEL_UNROLL for (int v = 0; v < Vectors; ++v) {
      float* sum = rows[r].sum + channel + v * kLanes;
      store(sum, load(sum) + sums[r][v]);
    }
  }
}

template <int Bits, int Rows>
void wide_values(QueryRow* rows, int dim, const Tile& tile, const TokenFloats* weights, int from, int to) {
  int c = 0;
  for (; c + kPageVectors * kLanes <= dim; c += kPageVectors * kLanes) {
    wide_channels<Bits, Rows, kPageVectors>(rows, dim, tile, weights, from, to, c);
  }
  for (; c < dim; c += kLanes) wide_channels<Bits, Rows, 1>(rows, dim, tile, weights, from, to, c);
}

// Takes `Spans` vectors of byte columns, and as many of their fields as the registers allow.
// At head sizes such as 80 the last vector overhangs the columns: it reads on into the page,
// which ends with its scales, and those lanes are dropped.
template <int Bits, int Rows, int Spans, int FirstField = 0>
ACCEL_INLINE void narrow_columns(QueryRow* rows, int columns, const Tile& tile, const TokenBytes* weights,
                                 const float* units, int column) {
  constexpr int kFields = lesser(8 / Bits, kPageVectors), kQuads = kPageTokens / 4;
  constexpr int kQuadsPerSum = lesser(kQuads, dot_steps(65535, 255 * ((1 << Bits) - 1)));
  static_assert(kQuads % kQuadsPerSum == 0);
  const ptrdiff_t ahead = tile.values_ahead;
  for (int begin = 0; begin < kQuads; begin += kQuadsPerSum) {
    Ints sums[Rows][Spans * kFields] = {};
    _Pragma("GCC unroll 1") for (int quad = begin; quad < begin + kQuadsPerSum; ++quad) {
      const uint8_t* at = tile.values + (quad * columns + column) * 4;
      if (FirstField == 0) prefetch_run<Spans * kLanes * 4>(at, ahead);
      Words values[Spans * kFields];
      ACCEL_UNROLL for (int v = 0; v < Spans * kFields; ++v) {
        values[v] = field_of<Bits>(load<Words>(at + v / kFields * kLanes * 4), FirstField + v % kFields);
      }
      ACCEL_UNROLL for (int r = 0; r < Rows; ++r) {
        const Words weight = splat_word(weights[r] + 4 * quad);
        ACCEL_UNROLL for (int v = 0; v < Spans * kFields; ++v) sums[r][v] = dot_step(sums[r][v], weight, values[v]);
      }
    }
    ACCEL_UNROLL for (int r = 0; r < Rows; ++r) {
      ACCEL_UNROLL for (int v = 0; v < Spans * kFields; ++v) {
        const int first = column + v / kFields * kLanes;
        const Vec unit = Spans > 1 ? splat(units[r]) : keep(lane_index() < columns - first, splat(units[r]));
        float* sum = rows[r].sum + (FirstField + v % kFields) * columns + first;
        store(sum, load(sum) + unit * to_float(unsigned_dot(sums[r][v])));
      }
    }
  }
  if constexpr (FirstField + kFields < 8 / Bits) {
    narrow_columns<Bits, Rows, Spans, FirstField + kFields>(rows, columns, tile, weights, units, column);
  }
}

// Adds units[r] * weights[r] * codes to each row's sum.
template <int Bits, int Rows>
void narrow_values(QueryRow* rows, int dim, const Tile& tile, const TokenBytes* weights, const float* units) {
  constexpr int kSpans = kPageVectors * Bits / 8;
  const int columns = dim * Bits / 8;
  int c = 0;
  if constexpr (kSpans > 1) {
    for (; c + kSpans * kLanes <= columns; c += kSpans * kLanes) {
      narrow_columns<Bits, Rows, kSpans>(rows, columns, tile, weights, units, c);
    }
  }
  for (; c < columns; c += kLanes) narrow_columns<Bits, Rows, 1>(rows, columns, tile, weights, units, c);
}
