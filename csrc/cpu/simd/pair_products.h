// Packed weights times 16-bit activations. One instruction multiplies and adds twice as many
// pairs as in float32, and the rounding is far below that of 8-bit weights.

// A block has codes [runs][rows][kInputRun], and then lines [groups][rows][2] with a group's step
// and its total.
struct PairBlock {
  int16_t* codes;
  float* lines;

  PairBlock(void* block, int rows, int padded)
      : codes(static_cast<int16_t*>(block)),
        lines(static_cast<float*>(block) + rows * padded / 2) {}
};

// The largest magnitude in each lane, and never zero.
ACCEL_INLINE Vec peaks_of(const float* x, int count) {
  Vec peaks = splat(1e-30f);
  for (int c = 0; c < count; c += kLanes)
    peaks = maximum(peaks, (Vec)(load<Words>(x + c) & 0x7fffffff));
  return peaks;
}

void round_to_pairs(const float* x, int padded, const Packed& panel, int rows, int row,
                    const PairBlock& block) {
  const int group = panel.group, largest = panel.activation_bits == 8 ? kLargestByte : 32767;
  for (int first = 0; first < padded; first += group) {
    const float step = lane_max(peaks_of(x + first, group)) / largest, inverse = 1 / step;
    Vec sums = {};
    for (int c = first; c < first + group; c += kLanes) {
      typedef int16_t Narrow __attribute__((vector_size(2 * kLanes)));
      const Vec level = load(x + c) * inverse + kRounder;
      sums += level - kRounder;
      store(block.codes + (c / kInputRun * rows + row) * kInputRun + c % kInputRun,
            __builtin_convertvector((Ints)level, Narrow));
    }
    float* line = block.lines + 2 * (first / group * rows + row);
    // A value that is not finite makes the total NaN, which reaches the result.
    line[0] = step, line[1] = step * lane_sum(sums);
  }
}

// One group of inputs, for some rows of a block and the whole panel.
template <int Bits, int Rows>
ACCEL_INLINE void multiply_group(const PairBlock& block, int block_rows, int first_row,
                                 const Packed& panel, int group, float* out) {
  constexpr int kRunBytes = tile_bytes_of(Bits, whole_runs(Bits) * kInputRun),
                kPasses = kPanelOutputs / (2 * kLanes);
  constexpr int kLines = (kPanelTiles * kRunBytes / 64 + kPasses - 1) / kPasses;
  constexpr int kRuns = whole_runs(Bits);
  const int runs = panel.group / (kRuns * kInputRun);
  const ptrdiff_t start = ptrdiff_t{group} * runs * kRunBytes, tile_bytes = panel.tile_bytes;
  // All four tiles are prefetched in turn, and past their end the streams go on in the next panel.
  ptrdiff_t ahead = start + kPackedAhead / (runs * kRunBytes) * runs * kRunBytes;
  ahead += ahead < tile_bytes ? 0 : (kPanelTiles - 1) * tile_bytes;
  prefetch_run<4 * kPanelOutputs>(panel.scales, (group + 4) * panel.scale_bytes);
  const float* lines = block.lines + 2 * (group * block_rows + first_row);

  for (int first = 0, cursor = 0; first < kPanelOutputs; first += 2 * kLanes) {
    const uint8_t* words = words_of(panel, first) + start;
    const ptrdiff_t second = kLanes < kTileOutputs ? 4 * kLanes : tile_bytes;
    const int16_t* x = block.codes + (group * runs * kRuns * block_rows + first_row) * kInputRun;
    Ints sums[Rows][2] = {};
    _Pragma("GCC unroll 1") for (int run = 0; run < runs;
                                 ++run, words += kRunBytes, x += kRuns * block_rows * kInputRun) {
      ACCEL_UNROLL for (int line = 0; line < kLines; ++line, ++cursor) {
        prefetch(panel.tiles, ahead + (cursor & 3) * tile_bytes + (cursor >> 2) * 64);
      }
      ACCEL_UNROLL for (int pair = 0; pair < kRuns * kRunPairs; ++pair) {
        const Words codes[] = {pair_of<Bits>(words, pair), pair_of<Bits>(words + second, pair)};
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

template <int Bits>
void multiply_pairs(const PairBlock& block, int rows, const Packed& panel, int groups, float* out) {
  const int parts = (rows + kPackedRows - 1) / kPackedRows, height = rows / parts,
            taller = rows % parts;
  for (int group = 0; group < groups; ++group) {
    for (int part = 0, row = 0; part < parts; ++part) {
      with_constant<kPackedRows>(height + (part < taller), [&](auto count) {
        multiply_group<Bits, decltype(count)::value>(block, rows, row, panel, group, out);
        row += decltype(count)::value;
      });
    }
  }
}
