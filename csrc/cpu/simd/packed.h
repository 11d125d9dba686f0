// The linear layer's inner loop on packed weights, whose layout is described in quant/packed.py.
//
// Activations are rounded to 16 bits in each group. One instruction then multiplies and adds twice
// as many pairs as in float32, and the rounding is far below that of 8-bit weights.

constexpr int kRunPairs = kInputRun / 2, kWordsBytes = 4 * kTileOutputs;

constexpr int kFloat4 = 1;  // stands for E2M1 codes where a template takes a number of bits
constexpr uint8_t kFloat4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// The runs of inputs that fill whole words, and those words.
constexpr int step_runs(int bits) { return bits == 3 ? 2 : 1; }
constexpr int step_words(int bits) { return bits == kFloat4 ? 2 : bits * step_runs(bits) / 2; }

void mix(float* x, int count, const float* before, const float* after) {
  for (int c = 0; before && c < count; ++c) x[c] *= before[c];
  for (float* block = x; block < x + count; block += kRotationBlock) {
    ACCEL_UNROLL for (int span = 1; span < kRotationBlock; span *= 2) {
      ACCEL_UNROLL for (int pair = 0; pair < kRotationBlock / 2; ++pair) {
        float *first = block + pair / span * span + pair, *second = first + span;
        const float sum = *first + *second;
        *second = *first - *second, *first = sum;
      }
    }
  }
  for (int c = 0; c < count; ++c) x[c] *= 0.17677669529663687f * (after ? after[c] : 1);
}

void round_row(const float* x, int padded, int group, int rows, int row, const Rounded& block) {
  for (int first = 0; first < padded; first += group) {
    Vec peaks = {}, poison = {};
    for (int c = first; c < first + group; c += kLanes) {
      peaks = maximum(peaks, maximum(load(x + c), -load(x + c)));
      poison += load(x + c) * 0;
    }
    const float peak = larger(lane_max(peaks), 1e-30f), inverse = 32767 / peak;
    Ints total = {};
    for (int c = first; c < first + group; c += kLanes) {
      typedef int16_t Narrow __attribute__((vector_size(2 * kLanes)));
      const Ints codes = nearest(load(x + c) * inverse);
      total += (Ints)((Words)codes << 16) >> 16;
      store(block.codes + (c / kInputRun * rows + row) * kInputRun + c % kInputRun,
            __builtin_convertvector(codes, Narrow));
    }
    float* line = block.lines + 2 * (first / group * rows + row);
    // A value that is not finite must propagate to the result, as it would in floats.
    line[0] = peak / 32767 + lane_sum(poison);
    line[1] = line[0] * lane_sum(to_float(total));
  }
}

// Two 16-bit codes in each lane: those of one pair of a run's inputs.
template <int Bits>
ACCEL_INLINE Words codes_of(const uint8_t* run, int pair) {
  if constexpr (Bits == kFloat4) return look_up(kFloat4Levels, codes_of<4>(run, pair)) & 0xff00ff;
  if constexpr (Bits == 3) {
    if (pair < 12) return codes_of<4>(run, pair) & 0x70007;
    Words last = {};
    for (int k = 0; k < 3; ++k) last |= (codes_of<4>(run, 4 * k + pair - 12) & 0x80008) >> (3 - k);
    return last;
  }
  typedef uint16_t Halves __attribute__((vector_size(4 * kLanes)));
  const uint8_t* word = run + pair * Bits / 16 * kWordsBytes;
  const int shift = pair * Bits % 16;
  Halves moved = load<Halves>(word) >> shift;
  if (shift + Bits > 16) moved |= load<Halves>(word + kWordsBytes) << (16 - shift);
  return shift + Bits == 16 ? (Words)moved : (Words)moved & ((1u << Bits) - 1) * 0x10001;
}

struct Line {
  Vec step, zero;
};

ACCEL_INLINE Line line_of(const Packed& panel, int group, int output) {
  if (panel.type == kScaledCodes) {
    const Words codes = load_uint8(panel.scales + group * kPanelOutputs + output);
    const Vec step = (Vec)((codes << 19) + (127 << 23)) * panel.unit;
    return {step, step * -panel.centre};
  }
  if (panel.type == kSignedCodes) {
    const Words codes = load_uint8(panel.scales + group * kPanelOutputs + output);
    const Words size = codes & 127;
    const Vec scale = size < 16 ? to_float((Ints)size) : (Vec)((size << 19) + (130 << 23));
    const Vec step = (Vec)((Words)scale | (codes & 128) << 24) * panel.unit;
    return {step, step * -panel.centre};
  }
  if (panel.type == kFloat4Codes) {
    const Words codes = load_uint8(panel.scales + group * kPanelOutputs + output);
    const Words size = codes & 127;
    const Vec scale = size < 8 ? to_float((Ints)size) * 0x1p-9f : (Vec)((size << 20) + (120 << 23));
    const Vec step = (Vec)((Words)scale | (codes & 128) << 24) * panel.unit;
    return {step, step * -panel.centre};
  }
  const uint8_t* low = panel.scales + 2 * (2 * group * kPanelOutputs + output);
  const Vec step = load_float16(low + 2 * kPanelOutputs) * panel.unit;
  return {step, load_float16(low) + step * 0.5f};
}

// One group of inputs, for some rows of a block and the whole panel.
template <int Bits, int Rows>
ACCEL_INLINE void multiply_group(const Rounded& block, int block_rows, int first_row,
                                 const Packed& panel, int group, float* out) {
  constexpr int kRunBytes = step_words(Bits) * kWordsBytes, kPasses = kPanelOutputs / (2 * kLanes);
  constexpr int kLines = (kPanelTiles * step_words(Bits) + kPasses - 1) / kPasses;
  constexpr int kRuns = step_runs(Bits);
  const int runs = panel.group / (kRuns * kInputRun);
  const ptrdiff_t start = ptrdiff_t{group} * runs * kRunBytes, tile_bytes = panel.tile_bytes;
  // All four tiles are prefetched in turn, and past their end the streams go on in the next panel.
  ptrdiff_t ahead = start + kPackedAhead / (runs * kRunBytes) * runs * kRunBytes;
  ahead += ahead < tile_bytes ? 0 : (kPanelTiles - 1) * tile_bytes;
  prefetch_run<4 * kPanelOutputs>(panel.scales, (group + 4) * panel.scale_bytes);
  const float* lines = block.lines + 2 * (group * block_rows + first_row);

  for (int first = 0, cursor = 0; first < kPanelOutputs; first += 2 * kLanes) {
    const uint8_t* words =
        panel.tiles + first / kTileOutputs * tile_bytes + start + first % kTileOutputs * 4;
    const ptrdiff_t second = kLanes < kTileOutputs ? 4 * kLanes : tile_bytes;
    const int16_t* x = block.codes + (group * runs * kRuns * block_rows + first_row) * kInputRun;
    Ints sums[Rows][2] = {};
    _Pragma("GCC unroll 1") for (int run = 0; run < runs;
                                 ++run, words += kRunBytes, x += kRuns * block_rows * kInputRun) {
      ACCEL_UNROLL for (int line = 0; line < kLines; ++line, ++cursor) {
        prefetch(panel.tiles, ahead + (cursor & 3) * tile_bytes + (cursor >> 2) * 64);
      }
      ACCEL_UNROLL for (int pair = 0; pair < kRuns * kRunPairs; ++pair) {
        const Words codes[] = {codes_of<Bits>(words, pair), codes_of<Bits>(words + second, pair)};
        ACCEL_UNROLL for (int row = 0; row < Rows; ++row) {
          const Words factors = splat_word(x + (pair / kRunPairs * block_rows + row) * kInputRun +
                                           pair % kRunPairs * 2);
          ACCEL_UNROLL for (int v = 0; v < 2; ++v) sums[row][v] =
              pair_step(sums[row][v], codes[v], factors);
        }
      }
    }
    ACCEL_UNROLL for (int v = 0; v < 2; ++v) {
      const Line line = line_of(panel, group, first + v * kLanes);
      ACCEL_UNROLL for (int row = 0; row < Rows; ++row) {
        float* at = out + (first_row + row) * kPanelOutputs + first + v * kLanes;
        store(at, load(at) + to_float(sums[row][v]) * line.step * lines[2 * row] +
                      line.zero * lines[2 * row + 1]);
      }
    }
  }
}

template <class Body>
ACCEL_INLINE void with_bits(const Packed& panel, Body body) {
  if (panel.type == kFloat4Codes) return body(Constant<kFloat4>{});
  if (panel.bits == 3) return body(Constant<3>{});
  with_constant<4>(panel.bits / 2,
                   [&](auto planes) { body(Constant<2 * decltype(planes)::value>{}); });
}

void multiply_packed(const Rounded& block, int rows, const Packed& panel, int groups, float* out) {
  const int parts = (rows + kPackedRows - 1) / kPackedRows, height = rows / parts,
            taller = rows % parts;
  __builtin_memset(out, 0, sizeof(float) * rows * kPanelOutputs);
  with_bits(panel, [&](auto bits) {
    for (int group = 0; group < groups; ++group) {
      for (int part = 0, row = 0; part < parts; ++part) {
        with_constant<kPackedRows>(height + (part < taller), [&](auto count) {
          multiply_group<decltype(bits)::value, decltype(count)::value>(block, rows, row, panel,
                                                                        group, out);
          row += decltype(count)::value;
        });
      }
    }
  });
}

void read_packed_row(const Packed& panel, int output, int inputs, float* out) {
  const int lane = output % kLanes, first = output - lane;
  const uint8_t* words =
      panel.tiles + first / kTileOutputs * panel.tile_bytes + first % kTileOutputs * 4;
  with_bits(panel, [&](auto bits) {
    constexpr int kBits = decltype(bits)::value, kStep = step_runs(kBits) * kInputRun;
    for (int start = 0; start < inputs; start += kStep, words += step_words(kBits) * kWordsBytes) {
      const Line line = line_of(panel, start / panel.group, first);
      float run[kStep];
      ACCEL_UNROLL for (int pair = 0; pair < kStep / 2; ++pair) {
        const uint32_t both = codes_of<kBits>(words, pair)[lane];
        run[2 * pair] = (both & 0xffff) * line.step[lane] + line.zero[lane];
        run[2 * pair + 1] = (both >> 16) * line.step[lane] + line.zero[lane];
      }
      __builtin_memcpy(out + start, run, 4 * lesser(kStep, inputs - start));
    }
  });
}
