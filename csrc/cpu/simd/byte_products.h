// Packed weights times 8-bit activations. Each 32-bit lane sums four inputs of one output.
//
// A step's codes are unpacked once. They stay in registers while many rows pass by, and for a few
// rows the sums do. Integer sums are exact, and each output adds its steps in order, so no row
// depends on its neighbours.

constexpr int step_inputs(int bits) { return bits == kFloat4 ? kInputRun : 2 * kInputRun; }

// How often `dot_step` can add to a sum, if that has 16 bits, without an overflow.
constexpr int safe_quads(int bits) {
  return kHasWideDots ? kMaxLanes : 32767 / (2 * kLargestByte * largest_level(bits));
}

// One row's activations for one step, in the order of `quad_of`. A block is [steps][rows] of them.
template <int Inputs>
struct ByteStep {
  int8_t codes[Inputs];
  int32_t start;  // what a symmetric grid's centre takes off each integer sum
  float step, total;
};

// Such a grid's centre costs nothing. Any other zero is one more product, with the inputs' total.
template <int Bits>
ACCEL_INLINE bool is_symmetric(const Packed& panel) {
  const bool is_centred = panel.type == kSignedCodes && panel.centre == 1 << (Bits - 1);
  return (Bits == kFloat4 || is_centred) && panel.group == step_inputs(Bits);
}

template <int Bits, int... Byte>
ACCEL_INLINE Words byte_order(std::integer_sequence<int, Byte...>) {
  static constexpr uint8_t kOrder[] = {input_of_byte(Bits, Byte)...};
  return splat_run(kOrder);
}

constexpr int kRoundingAhead = 4096;

// Takes kLanes steps at a time, so that their peaks and sums each fill one vector.
template <int Inputs>
void round_to_bytes(const float* x, int padded, int group, float centre, Words order, int rows,
                    ByteStep<Inputs>* out) {
  constexpr int kVectors = Inputs / kLanes;
  for (int first = 0; first < padded; first += kLanes * Inputs, out += kLanes * rows) {
    const int count = lesser(kLanes, (padded - first) / Inputs);
    auto start_of = [&](int i) { return first + lesser(i, count - 1) * Inputs; };
    // Past a row's end, this reaches the next row of a prompt.
    prefetch_run<4 * kLanes * Inputs>(reinterpret_cast<const uint8_t*>(x + first), kRoundingAhead);
    Vec parts[kLanes];
    if (group == Inputs) {
      ACCEL_UNROLL for (int i = 0; i < kLanes; ++i) parts[i] = peaks_of(x + start_of(i), Inputs);
    } else {
      for (int i = 0; i < kLanes; ++i) parts[i] = peaks_of(x + start_of(i) / group * group, group);
    }
    const Vec step =
        fold_each(parts, [](Vec a, Vec b) { return maximum(a, b); }) / float{kLargestByte};
    alignas(64) float inverses[kLanes];
    store(inverses, 1 / step);

    alignas(64) int8_t bytes[kLanes * Inputs];
    Ints codes[4];
    ACCEL_UNROLL for (int i = 0; i < kLanes; ++i) {
      ACCEL_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Vec level = load(x + start_of(i) + v * kLanes) * inverses[i] + kRounder;
        parts[i] = v ? parts[i] + (level - kRounder) : level - kRounder;
        const int index = i * kVectors + v;
        codes[index % 4] = (Ints)((Words)level - (Words)splat(kRounder));
        if (index % 4 == 3)
          store(bytes + (index - 3) * kLanes, shuffle_bytes(to_int8(codes), order));
      }
    }
    // A value that is not finite makes its sum NaN, which must reach the result.
    const Vec sum = fold_each(parts, [](Vec a, Vec b) { return a + b; });
    const Vec poisoned = step + sum * 0, total = step * sum;
    const Ints start = nearest(sum * -centre);
    for (int i = 0; i < count; ++i) {
      ByteStep<Inputs>& own = out[i * rows];
      __builtin_memcpy(own.codes, bytes + i * Inputs, Inputs);
      own.start = start[i], own.step = poisoned[i], own.total = total[i];
    }
  }
}

template <int Bits>
void round_to_bytes(const float* x, int padded, const Packed& panel, int rows, int row,
                    void* block) {
  round_to_bytes(x, padded, panel.group, is_symmetric<Bits>(panel) ? panel.centre : 0,
                 byte_order<Bits>(std::make_integer_sequence<int, kInputRun>{}), rows,
                 static_cast<ByteStep<step_inputs(Bits)>*>(block) + row);
}

// The weights of one step, for some vectors of outputs. Codes that are not held are unpacked as
// they are needed, which leaves the registers to the rows' sums.
template <int Bits, bool IsSymmetric, int Vectors, bool IsHeld>
struct ByteWeights {
  static constexpr int kStep = step_inputs(Bits), kQuads = kStep / 4, kWidth = Vectors * kLanes;
  static constexpr int kRun = lesser(kQuads, safe_quads(Bits));
  const Packed& panel;
  const uint8_t* words;
  int group, output;
  Words held[Vectors][kQuads];
  Line lines[Vectors];

  ACCEL_INLINE ByteWeights(const Packed& panel, const uint8_t* words, int group, int output)
      : panel(panel), words(words), group(group), output(output) {
    if constexpr (IsHeld) {
      ACCEL_UNROLL for (int v = 0; v < Vectors; ++v) {
        lines[v] = read_line(v);
        ACCEL_UNROLL for (int quad = 0; quad < kQuads; ++quad) held[v][quad] = unpack(v, quad);
      }
    }
  }

  ACCEL_INLINE Line read_line(int v) const {
    return IsSymmetric
               ? small_float_line<Bits == kFloat4 ? 3 : 4>(panel, group, output + v * kLanes)
               : line_of(panel, group, output + v * kLanes);
  }

  ACCEL_INLINE Words unpack(int v, int quad) const {
    const uint8_t* at = words;
    // Or else the compiler keeps a word in a register for its next quad, and spills a sum.
    if constexpr (!IsHeld) asm volatile("" : "+r"(at));
    const int lane = v * kLanes;
    return quad_of<Bits>(at + lane / kTileOutputs * panel.tile_bytes + lane % kTileOutputs * 4,
                         quad);
  }

  template <int Rows>
  ACCEL_INLINE void multiply(const ByteStep<kStep>* x, float* out) const {
    Ints sums[Rows][Vectors], runs[Rows][Vectors];
    ACCEL_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      Words codes[Vectors];
      ACCEL_UNROLL for (int v = 0; v < Vectors; ++v) codes[v] =
          IsHeld ? held[v][quad] : unpack(v, quad);
      ACCEL_UNROLL for (int row = 0; row < Rows; ++row) {
        const Words factors = splat_word(x[row].codes + 4 * quad);
        const Ints start = (Ints)splat_word(&x[row].start);
        ACCEL_UNROLL for (int v = 0; v < Vectors; ++v) {
          Ints &sum = sums[row][v], &run = runs[row][v];
          if constexpr (kHasWideDots) {
            sum = dot_step(quad ? sum : start, codes[v], factors);
          } else {
            run = quad % kRun ? dot_step(run, codes[v], factors) : dot_start(codes[v], factors);
            if (quad % kRun == kRun - 1) sum = (quad < kRun ? start : sum) + signed_dot(run);
          }
        }
      }
    }
    Line own[Vectors];
    ACCEL_UNROLL for (int v = 0; v < Vectors; ++v) own[v] = IsHeld ? lines[v] : read_line(v);
    ACCEL_UNROLL for (int row = 0; row < Rows; ++row) {
      const Vec step = splat(x[row].step), total = splat(x[row].total);
      ACCEL_UNROLL for (int v = 0; v < Vectors; ++v) {
        float* at = out + row * kPanelOutputs + v * kLanes;
        Vec result = load(at) + to_float(sums[row][v]) * (step * own[v].step);
        if (!IsSymmetric) result += own[v].zero * total;
        store(at, result);
      }
    }
  }
};

// Takes a strip of the panel's tiles at a time, and prefetches the next strip as a single stream.
// On Zen 5, one stream reads 39 GB/s, and four read 30. `Rows` is zero for any number of them.
template <int Bits, bool IsSymmetric, int Rows>
void multiply_strips(const void* block, int rows, const Packed panel, int groups, float* out) {
  typedef ByteWeights<Bits, IsSymmetric, Rows ? kTileOutputs / kLanes : kByteVectors, !Rows>
      Weights;
  constexpr int kStepBytes = tile_bytes_of(Bits, Weights::kStep), kWidth = Weights::kWidth;
  constexpr int kOutputs = greater(kWidth, kTileOutputs), kTiles = kOutputs / kTileOutputs;
  const int steps = IsSymmetric ? 1 : panel.group / Weights::kStep;
  const ptrdiff_t scale_share =
      (IsSymmetric ? kPanelOutputs : panel.scale_bytes) * kOutputs / kPanelOutputs;
  ptrdiff_t ahead = kTiles * panel.tile_bytes, scales_ahead = groups * panel.scale_bytes;
  for (int first = 0; first < kPanelOutputs; first += kOutputs) {
    const auto* x = static_cast<const ByteStep<Weights::kStep>*>(block);
    const uint8_t* words = words_of(panel, first);
    for (int group = 0; group < groups; ++group, scales_ahead += scale_share) {
      prefetch_run<IsSymmetric ? 1 : 4 * kOutputs>(panel.scales, scales_ahead);
      for (int step = 0; step < steps; ++step, words += kStepBytes, x += rows) {
        prefetch_run<kTiles * kStepBytes>(panel.tiles, ahead);
        ahead += kTiles * kStepBytes;
        _Pragma("GCC unroll 1") for (int lane = 0; lane < kOutputs; lane += kWidth) {
          const Weights weights(panel, words + 4 * lane, group, first + lane);
          const auto *row = x, *end = x + rows;
          float* sums = out + first + lane;
          if constexpr (Rows > 0) {
            weights.template multiply<Rows>(row, sums);
            continue;
          }
          _Pragma("GCC unroll 1") for (int left = rows / kByteRows; left;
                                       --left, row += kByteRows,
                                       sums += kByteRows * kPanelOutputs) {
            weights.template multiply<kByteRows>(row, sums);
          }
          _Pragma("GCC unroll 1") for (; row < end; ++row, sums += kPanelOutputs) {
            weights.template multiply<1>(row, sums);
          }
        }
      }
    }
  }
}

template <int Bits, bool IsSymmetric>
void multiply_rows(const void* block, int rows, const Packed& panel, int groups, float* out) {
  if constexpr (kFewRows > 0 && safe_quads(Bits) * 4 >= step_inputs(Bits)) {
    if (rows <= kFewRows) {
      return with_constant<kFewRows>(rows, [&](auto count) {
        multiply_strips<Bits, IsSymmetric, decltype(count)::value>(block, rows, panel, groups, out);
      });
    }
  }
  multiply_strips<Bits, IsSymmetric, 0>(block, rows, panel, groups, out);
}

template <int Bits>
void multiply_bytes(const void* block, int rows, const Packed& panel, int groups, float* out) {
  if (is_symmetric<Bits>(panel)) return multiply_rows<Bits, true>(block, rows, panel, groups, out);
  multiply_rows<Bits, false>(block, rows, panel, groups, out);
}
