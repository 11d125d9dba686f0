// The linear layer's inner loop: a block of rows times a panel of 64 outputs.

constexpr int kPanelTiles = kPanelOutputs / kTileOutputs;
// A stretch of 64 inputs, the one prefetched and their activations fit a 32 KB L1 cache. With many
// rows the loop is compute-bound, and a stretch twice as long saves 6% on Zen 3.
constexpr int stretch_runs(int rows) { return rows > 12 ? 8 : 4; }

constexpr int pair_bytes(int64_t type) { return 2 * kTileOutputs * (type == kFloat32 ? 4 : 2); }

void interleave(const float* x, int inputs, const Norm* norm, int rows, float* block) {
  const int whole = inputs / kInputRun * kInputRun;
  const float* weight = norm ? static_cast<const float*>(norm->weight.data) : nullptr;
  float inverse = 1;
  if (norm) {
    Vec squares = {};
    for (int c = 0; c < whole; c += kLanes) squares += load(x + c) * load(x + c);
    float total = lane_sum(squares);
    for (int c = whole; c < inputs; ++c) total += x[c] * x[c];
    inverse = 1 / __builtin_sqrtf(total / inputs + norm->eps);
  }
  for (int c = 0; c < whole; c += kLanes) {
    const Vec value =
        norm ? load(x + c) * inverse * (norm->offset + load(weight + c)) : load(x + c);
    store(block + c / kInputRun * kInputRun * rows + c % kInputRun, value);
  }
  for (int c = whole; whole < inputs && c < whole + kInputRun; ++c) {
    const float value = c >= inputs ? 0 : norm ? x[c] * inverse * (norm->offset + weight[c]) : x[c];
    block[whole * rows + c - whole] = value;
  }
}

// The weights of kLanes outputs for the first or second input of a pair.
template <WeightType Type>
ACCEL_INLINE Vec weights_of(const uint8_t* pair, int second, int output) {
  if constexpr (Type == kBFloat16) {
    const Words both = load<Words>(pair + 4 * output);
    return (Vec)(second ? both & 0xffff0000u : both << 16);
  } else if constexpr (Type == kFloat16) {
    return load_float16(pair + 2 * (second * kTileOutputs + output));
  } else {
    return load(pair + 4 * (second * kTileOutputs + output));
  }
}

// The stretch of a panel's inputs that a group of rows takes next.
struct Stretch {
  const uint8_t* panel;
  ptrdiff_t tile_bytes;
  int first_run, runs;
  // Each group of rows prefetches its share of the next stretch, in all four tiles at once. So
  // memory stays busy however many passes the registers force on this one.
  ptrdiff_t cursor, cursor_step;
};

// Every output sums its inputs in order, so a row's result does not depend on its neighbours.
template <WeightType Type, int Rows>
void multiply_rows(const float* block, int block_rows, Stretch& stretch, float* out) {
  constexpr int kVectors = Rows * 4 <= kLinearSums * 2 / 3 ? 4 : 2;
  constexpr int kPasses = kPanelOutputs / (kVectors * kLanes), kPairs = kInputRun / 2;
  constexpr int kPairBytes = pair_bytes(Type);
  const ptrdiff_t tile_bytes = stretch.tile_bytes, cursor_step = stretch.cursor_step;
  ptrdiff_t cursor = stretch.cursor;

  for (int first = 0; first < kPanelOutputs; first += kVectors * kLanes) {
    const uint8_t* pairs =
        stretch.panel + first / kTileOutputs * tile_bytes + stretch.first_run * kPairs * kPairBytes;
    const int skipped = kVectors * kLanes < kTileOutputs ? first % kTileOutputs : 0;
    const float* x = block + stretch.first_run * block_rows * kInputRun;
    Vec sums[Rows][kVectors];
    ACCEL_UNROLL for (int row = 0; row < Rows; ++row) {
      ACCEL_UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] =
          load(out + row * kPanelOutputs + first + v * kLanes);
    }
    for (int run = stretch.runs; run > 0; --run, x += (block_rows - 1) * kInputRun) {
      // Past the tiles' end, the streams go on in the next panel.
      const ptrdiff_t jump = cursor < tile_bytes ? 0 : (kPanelTiles - 1) * tile_bytes;
      _Pragma("GCC unroll 1") for (int part = 0; part < kPairs / kPasses;
                                   ++part, cursor += cursor_step) {
        ACCEL_UNROLL for (int tile = 0; tile < kPanelTiles; ++tile) {
          prefetch_run<kPairBytes>(stretch.panel, tile * tile_bytes + jump + cursor);
        }
        ACCEL_UNROLL for (int input = 0; input < 2 * kPasses; ++input) {
          Vec weights[kVectors];
          ACCEL_UNROLL for (int v = 0; v < kVectors; ++v) {
            const uint8_t* pair =
                pairs + v * kLanes / kTileOutputs * tile_bytes + input / 2 * kPairBytes;
            weights[v] = weights_of<Type>(pair, input % 2, skipped + v * kLanes % kTileOutputs);
          }
          ACCEL_UNROLL for (int row = 0; row < Rows; ++row) {
            const Vec factor = splat(x[row * kInputRun + input]);
            ACCEL_UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] += factor * weights[v];
          }
        }
        pairs += kPasses * kPairBytes;
        x += 2 * kPasses;
      }
    }
    ACCEL_UNROLL for (int row = 0; row < Rows; ++row) {
      ACCEL_UNROLL for (int v = 0; v < kVectors; ++v)
          store(out + row * kPanelOutputs + first + v * kLanes, sums[row][v]);
    }
  }
  stretch.cursor = cursor;
}

void multiply(const float* block, int rows, const void* panel, int inputs, int64_t type,
              float* out) {
  constexpr int kMostRows = kLinearSums / 2;
  const int runs = inputs / kInputRun, groups = (rows + kMostRows - 1) / kMostRows;
  const int run_bytes = kInputRun / 2 * pair_bytes(type), height = rows / groups,
            taller = rows % groups;
  Stretch stretch{static_cast<const uint8_t*>(panel),      ptrdiff_t{runs} * run_bytes, 0, 0, 0,
                  (pair_bytes(type) + groups - 1) / groups};
  __builtin_memset(out, 0, sizeof(float) * rows * kPanelOutputs);
  for (; stretch.first_run < runs; stretch.first_run += stretch_runs(rows)) {
    stretch.runs = lesser(stretch_runs(rows), runs - stretch.first_run);
    stretch.cursor = ptrdiff_t{stretch.first_run + stretch_runs(rows)} * run_bytes;
    for (int group = 0, row = 0; group < groups; ++group) {
      with_constant<kMostRows>(height + (group < taller), [&](auto count) {
        constexpr int kRows = decltype(count)::value;
        const float* x = block + row * kInputRun;
        float* sums = out + row * kPanelOutputs;
        if (type == kBFloat16) multiply_rows<kBFloat16, kRows>(x, rows, stretch, sums);
        if (type == kFloat16) multiply_rows<kFloat16, kRows>(x, rows, stretch, sums);
        if (type == kFloat32) multiply_rows<kFloat32, kRows>(x, rows, stretch, sums);
        row += kRows;
      });
    }
  }
}

void read_row(const uint8_t* panel, int output, int inputs, int64_t type, float* out) {
  const int pairs = (inputs + kInputRun - 1) / kInputRun * kInputRun / 2;
  const uint8_t* tile = panel + ptrdiff_t{output / kTileOutputs} * pairs * pair_bytes(type);
  const int lane = output % kLanes, first = output % kTileOutputs - lane;
  for (int c = 0; c < inputs; ++c) {
    const uint8_t* pair = tile + ptrdiff_t{c / 2} * pair_bytes(type);
    out[c] = (type == kBFloat16  ? weights_of<kBFloat16>(pair, c % 2, first)
              : type == kFloat16 ? weights_of<kFloat16>(pair, c % 2, first)
                                 : weights_of<kFloat32>(pair, c % 2, first))[lane];
  }
}

// Four prefetched streams, as in the linear layer: a single stream reads more slowly.
uint32_t checksum(const uint8_t* data, int64_t bytes) {
  const int64_t quarter = bytes / 4;
  Words sum = {};
  for (int64_t line = 0; line < quarter; line += 64) {
    ACCEL_UNROLL for (int stream = 0; stream < 4; ++stream) {
      const uint8_t* at = data + stream * quarter + line;
      prefetch(at, 2048);
      ACCEL_UNROLL for (int part = 0; part < 64; part += 4 * kLanes) sum += load<Words>(at + part);
    }
  }
  uint32_t total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += sum[lane];
  return total;
}
