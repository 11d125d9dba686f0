// Products of a few query rows with one page. They see raw codes: scales are applied outside,
// once per token. Pages of 8 bits and more are widened to float32. Pages of 4 and 2 bits meet
// 8-bit queries and weights in integer products, where each 32-bit lane sums four channels of
// one key, or four tokens of one value channel, so that no sum crosses lanes.
//
// Without VNNI a lane is two 16-bit sums. Queries and weights are scaled so that those cannot
// overflow on any page, which spares widening them on the way.

using TokenFloats = float[kPageTokens];
using TokenBytes = uint8_t[kPageTokens];

ACCEL_INLINE Vec load_bfloat16(const void* from) { return (Vec)(load_uint16(from) << 16); }

template <int Bits>
ACCEL_INLINE Vec load_wide(const uint8_t* page, ptrdiff_t index) {
  if constexpr (Bits == 32) return load(page + 4 * index);
  if constexpr (Bits == 16) return load_bfloat16(page + 2 * index);
  return to_float((Ints)load_uint8(page + index));
}

template <int Bits>
ACCEL_INLINE Words field_of(Words bytes, int field) {
  return (bytes >> field * Bits) & (0x01010101u * ((1 << Bits) - 1));
}

// Prefetches the next key and value pages in step with the work on these, as four streams: the
// halves of each. That keeps more reads in flight than following the work's own order does.
// `Bits` is the width of the page being read.
template <int Bits>
class Lookahead {
 public:
  // `done` counts bytes of work: first through the keys, then through the values.
  Lookahead(const Tile& tile, int dim, bool reads_values, int done)
      : key_bits_(tile.key_codec.bits),
        value_bits_(tile.value_codec.bits),
        half_(4 * dim),
        keys_(tile.keys + tile.keys_ahead),
        values_(tile.values + tile.values_ahead) {
    advance(done + (reads_values ? 8 * dim * Bits : 0));
  }

  // Calls step(i) for i in [from, to), each being `Bytes` of work, with prefetches before every
  // `Steps` of them. Asking for a line twice is cheaper than a branch that would avoid it.
  template <int Bytes, int Steps, class Step>
  ACCEL_INLINE void run(int from, int to, Step step) {
    _Pragma("GCC unroll 1") for (; from + Steps <= to; from += Steps) {
      ACCEL_UNROLL for (int half = 0; half < 2; ++half) {
        prefetch_run<Steps * Bytes / 4>(keys_, half * half_ * key_bits_);
        prefetch_run<Steps * Bytes / 4>(values_, half * half_ * value_bits_);
      }
      advance(Steps * Bytes);
      ACCEL_UNROLL for (int i = 0; i < Steps; ++i) step(from + i);
    }
    _Pragma("GCC unroll 1") for (; from < to; ++from) step(from);
  }

 private:
  ACCEL_INLINE void advance(int bytes) {
    keys_ += bytes / (4 * Bits) * key_bits_;
    values_ += bytes / (4 * Bits) * value_bits_;
  }

  const ptrdiff_t key_bits_, value_bits_, half_;
  const uint8_t *keys_, *values_;
};

template <int Bits, int Rows>
void wide_scores(const QueryRow* rows, int dim, const Tile& tile, TokenFloats* scores) {
  const uint8_t* page = tile.keys;
  Lookahead<Bits> next(tile, dim, false, 0);
  for (int first = 0; first < kPageTokens; first += kPageVectors * kLanes) {
    Vec sums[Rows][kPageVectors] = {};
    next.template run<kPageVectors * kLanes * Bits / 8, 2>(0, dim, [&](ptrdiff_t c) ACCEL_ALWAYS {
      const ptrdiff_t index = c * kPageTokens + first;
      Vec keys[kPageVectors];
      ACCEL_UNROLL for (int v = 0; v < kPageVectors; ++v) keys[v] =
          load_wide<Bits>(page, index + v * kLanes);
      ACCEL_UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec query = splat(rows[r].query[c]);
        ACCEL_UNROLL for (int v = 0; v < kPageVectors; ++v) sums[r][v] += query * keys[v];
      }
    });
    ACCEL_UNROLL for (int r = 0; r < Rows; ++r) {
      ACCEL_UNROLL for (int v = 0; v < kPageVectors; ++v)
          store(scores[r] + first + v * kLanes, sums[r][v]);
    }
  }
}

template <int Bits, int Rows>
void narrow_scores(const QueryRow* rows, int dim, const Tile& tile, TokenFloats* scores) {
  constexpr int kFields = 8 / Bits;
  Lookahead<Bits> next(tile, dim, false, 0);
  for (int first = 0; first < kPageTokens; first += kPageVectors * kLanes) {
    const uint8_t* page = tile.keys + first * 4;
    Ints sums[Rows][kPageVectors] = {};
    next.template run<kPageVectors * kLanes * 4, Bits / 2>(
        0, dim / (4 * kFields), [&](ptrdiff_t word) ACCEL_ALWAYS {
          ACCEL_UNROLL for (int field = 0; field < kFields; ++field) {
            Words keys[kPageVectors];
            ACCEL_UNROLL for (int v = 0; v < kPageVectors; ++v) {
              keys[v] =
                  field_of<Bits>(load<Words>(page + (word * kPageTokens + v * kLanes) * 4), field);
            }
            ACCEL_UNROLL for (int r = 0; r < Rows; ++r) {
              const Words query = splat_word(rows[r].codes + (word * kFields + field) * 4);
              ACCEL_UNROLL for (int v = 0; v < kPageVectors; ++v) sums[r][v] =
                  dot_step(sums[r][v], keys[v], query);
            }
          }
        });
    ACCEL_UNROLL for (int r = 0; r < Rows; ++r) {
      ACCEL_UNROLL for (int v = 0; v < kPageVectors; ++v) {
        store(scores[r] + first + v * kLanes, to_float(signed_dot(sums[r][v])));
      }
    }
  }
}

// Reads only the slots in [from, to): any other may hold NaN, which a zero weight would not hide.
template <int Bits, int Rows, int Vectors>
ACCEL_INLINE void wide_channels(QueryRow* rows, int dim, const Tile& tile,
                                const TokenFloats* weights, int from, int to, int channel) {
  const uint8_t* page = tile.values;
  Lookahead<Bits> next(tile, dim, true, channel * 8 * Bits);
  Vec sums[Rows][Vectors] = {};
  next.template run<Vectors * kLanes * Bits / 8, 2>(from, to, [&](ptrdiff_t slot) ACCEL_ALWAYS {
    const ptrdiff_t index = slot * dim + channel;
    Vec values[Vectors];
    ACCEL_UNROLL for (int v = 0; v < Vectors; ++v) values[v] =
        load_wide<Bits>(page, index + v * kLanes);
    ACCEL_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec weight = splat(weights[r][slot]);
      ACCEL_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] += weight * values[v];
    }
  });
  ACCEL_UNROLL for (int r = 0; r < Rows; ++r) {
    ACCEL_UNROLL for (int v = 0; v < Vectors; ++v) {
      float* sum = rows[r].sum + channel + v * kLanes;
      store(sum, load(sum) + sums[r][v]);
    }
  }
}

template <int Bits, int Rows>
void wide_values(QueryRow* rows, int dim, const Tile& tile, const TokenFloats* weights, int from,
                 int to) {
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
ACCEL_INLINE void narrow_columns(QueryRow* rows, int columns, const Tile& tile,
                                 const TokenBytes* weights, const float* units, int column) {
  constexpr int kFields = lesser(8 / Bits, kPageVectors), kQuads = kPageTokens / 4;
  constexpr int kStep = Spans * kLanes * 4 * kFields * Bits / 8;
  Lookahead<Bits> next(tile, columns * 8 / Bits, true,
                       column * kPageTokens + FirstField / kFields * kStep * kQuads);
  const uint8_t* at = tile.values + column * 4;
  // Hides that every column has the same weights, or GCC would widen them all onto the stack.
  asm volatile("" : "+r"(weights));
  Ints sums[Rows][Spans * kFields] = {};
  next.template run<kStep, 2>(0, kQuads, [&](ptrdiff_t quad) ACCEL_ALWAYS {
    Words values[Spans * kFields];
    ACCEL_UNROLL for (int v = 0; v < Spans * kFields; ++v) {
      values[v] =
          field_of<Bits>(load<Words>(at + v / kFields * kLanes * 4), FirstField + v % kFields);
    }
    at += columns * 4;
    ACCEL_UNROLL for (int r = 0; r < Rows; ++r) {
      const Words weight = splat_word(weights[r] + 4 * quad);
      ACCEL_UNROLL for (int v = 0; v < Spans * kFields; ++v) sums[r][v] =
          dot_step(sums[r][v], weight, values[v]);
    }
  });
  ACCEL_UNROLL for (int r = 0; r < Rows; ++r) {
    ACCEL_UNROLL for (int v = 0; v < Spans * kFields; ++v) {
      const int first = column + v / kFields * kLanes;
      const Vec unit =
          Spans > 1 ? splat(units[r]) : keep(lane_index() < columns - first, splat(units[r]));
      float* sum = rows[r].sum + (FirstField + v % kFields) * columns + first;
      store(sum, load(sum) + unit * to_float(unsigned_dot(sums[r][v])));
    }
  }
  if constexpr (FirstField + kFields < 8 / Bits) {
    narrow_columns<Bits, Rows, Spans, FirstField + kFields>(rows, columns, tile, weights, units,
                                                            column);
  }
}

// Adds units[r] * weights[r] * codes to each row's sum.
template <int Bits, int Rows>
void narrow_values(QueryRow* rows, int dim, const Tile& tile, const TokenBytes* weights,
                   const float* units) {
  constexpr int kSpans = kPageVectors * Bits / 8;
  const int columns = dim * Bits / 8;
  int c = 0;
  if constexpr (kSpans > 1) {
    for (; c + kSpans * kLanes <= columns; c += kSpans * kLanes) {
      narrow_columns<Bits, Rows, kSpans>(rows, columns, tile, weights, units, c);
    }
  }
  for (; c < columns; c += kLanes)
    narrow_columns<Bits, Rows, 1>(rows, columns, tile, weights, units, c);
}
