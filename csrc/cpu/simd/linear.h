// The linear layer's inner loop: a block of rows times a panel of 64 outputs.

// How far ahead each tile's stream is prefetched. Measured on Ice Lake at 1 to 8 rows.
constexpr ptrdiff_t kWeightsAhead = 2048;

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
    const Vec value = norm ? load(x + c) * inverse * (norm->offset + load(weight + c)) : load(x + c);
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

// Every output sums its inputs in order, so a row's result does not depend on its neighbours.
template <WeightType Type, int Rows>
void multiply_rows(const float* block, const uint8_t* panel, int inputs, float* out) {
  constexpr int kVectors = Rows * 4 <= kLinearSums * 2 / 3 ? 4 : 2;
  constexpr int kPairBytes = 2 * kTileOutputs * (Type == kFloat32 ? 4 : 2);
  constexpr int kRunBytes = kPairBytes * kInputRun / 2;
  const ptrdiff_t tile_bytes = ptrdiff_t{inputs} / 2 * kPairBytes;

  for (int first = 0; first < kPanelOutputs; first += kVectors * kLanes) {
    const uint8_t* run = panel + first / kTileOutputs * tile_bytes;
    const int skipped = kVectors * kLanes < kTileOutputs ? first % kTileOutputs : 0;
    constexpr int kTiles = greater(1, kVectors * kLanes / kTileOutputs);
    const float* x = block;
    Vec sums[Rows][kVectors] = {};
    for (ptrdiff_t done = 0; done < tile_bytes; done += kRunBytes, run += kRunBytes, x += Rows * kInputRun) {
      // Near its end, a tile's stream moves on to the tile that takes its place in the next round.
      const ptrdiff_t ahead = kWeightsAhead + (done + kWeightsAhead < tile_bytes ? 0 : (kTiles - 1) * tile_bytes);
      _Pragma("GCC unroll 1") for (int pair = 0; pair < kInputRun / 2; ++pair) {
        ACCEL_UNROLL for (int tile = 0; tile < kTiles; ++tile) {
          ACCEL_UNROLL for (int line = 0; line < kPairBytes; line += 64) {
            prefetch(run + tile * tile_bytes + pair * kPairBytes + line, ahead);
          }
        }
        ACCEL_UNROLL for (int second = 0; second < 2; ++second) {
          Vec weights[kVectors];
          ACCEL_UNROLL for (int v = 0; v < kVectors; ++v) {
            const uint8_t* tile = run + v * kLanes / kTileOutputs * tile_bytes;
            weights[v] = weights_of<Type>(tile + pair * kPairBytes, second, skipped + v * kLanes % kTileOutputs);
          }
          ACCEL_UNROLL for (int row = 0; row < Rows; ++row) {
            const Vec input = splat(x[row * kInputRun + 2 * pair + second]);
            ACCEL_UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] += input * weights[v];
          }
        }
      }
    }
    ACCEL_UNROLL for (int row = 0; row < Rows; ++row) {
      ACCEL_UNROLL for (int v = 0; v < kVectors; ++v) {
        store(out + row * kPanelOutputs + first + v * kLanes, sums[row][v]);
      }
    }
  }
}

void multiply(const float* block, int rows, const void* panel, int inputs, int64_t type, float* out) {
  const uint8_t* tiles = static_cast<const uint8_t*>(panel);
  with_constant<kLinearSums / 2>(rows, [&](auto height) {
    constexpr int kRows = decltype(height)::value;
    if (type == kBFloat16) multiply_rows<kBFloat16, kRows>(block, tiles, inputs, out);
    if (type == kFloat16) multiply_rows<kFloat16, kRows>(block, tiles, inputs, out);
    if (type == kFloat32) multiply_rows<kFloat32, kRows>(block, tiles, inputs, out);
  });
}

// Four prefetched streams, as in the linear layer: a single stream reads more slowly.
uint32_t checksum(const uint8_t* data, int64_t bytes) {
  const int64_t quarter = bytes / 4;
  Words sum = {};
  for (int64_t line = 0; line < quarter; line += 64) {
    ACCEL_UNROLL for (int stream = 0; stream < 4; ++stream) {
      const uint8_t* at = data + stream * quarter + line;
      prefetch(at, kWeightsAhead);
      ACCEL_UNROLL for (int part = 0; part < 64; part += 4 * kLanes) sum += load<Words>(at + part);
    }
  }
  uint32_t total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += sum[lane];
  return total;
}
