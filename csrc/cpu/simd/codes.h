// Reads packed weights, whose layout is described in quant/kernels/operand.py.

constexpr int kRunPairs = kInputRun / 2, kWordsBytes = 4 * kTileOutputs;
// Stands for E2M1 codes where a template takes a number of bits. They are read as these levels:
// twice the value, plus 12.
constexpr int kFloat4 = 1;
constexpr uint8_t kFloat4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

constexpr int width_of(int bits) { return bits == kFloat4 ? 4 : bits; }
constexpr int largest_level(int bits) { return bits == kFloat4 ? 24 : (1 << bits) - 1; }
// The bytes that so many inputs take in a tile.
constexpr int tile_bytes_of(int bits, int inputs) {
  return width_of(bits) * inputs * kTileOutputs / 8;
}
// The fewest runs of inputs that fill whole words.
constexpr int whole_runs(int bits) { return bits == 3 ? 2 : 1; }

template <class Body>
ACCEL_INLINE void with_bits(const Packed& panel, Body body) {
  if (panel.type == kFloat4Codes) return body(Constant<kFloat4>{});
  if (panel.bits == 3) return body(Constant<3>{});
  with_constant<4>(panel.bits / 2,
                   [&](auto planes) { body(Constant<2 * decltype(planes)::value>{}); });
}

// Where the words of the lanes from `output` on begin.
ACCEL_INLINE const uint8_t* words_of(const Packed& panel, int output) {
  return panel.tiles + output / kTileOutputs * panel.tile_bytes + output % kTileOutputs * 4;
}

// One of the four words of nibbles that 32 codes of 3 bits stand for. Top bits are undefined.
ACCEL_INLINE Words nibbles_of_three(const uint8_t* words, int word) {
  if (word < 3) return load<Words>(words + word * kWordsBytes);
  Words last = {};
  ACCEL_UNROLL for (int k = 0; k < 3; ++k) last |=
      load<Words>(words + k * kWordsBytes) >> (3 - k) & 0x11111111u << k;
  return last;
}

// Two 16-bit codes in each lane: those of one pair of inputs.
template <int Bits>
ACCEL_INLINE Words pair_of(const uint8_t* words, int pair) {
  if constexpr (Bits == kFloat4) {
    return shuffle_bytes(splat_run(kFloat4Levels), pair_of<4>(words, pair)) & 0xff00ff;
  } else if constexpr (Bits == 3) {
    return nibbles_of_three(words, pair / 4) >> pair % 4 * 4 & 0x70007;
  } else {
    const uint8_t* word = words + pair * Bits / 16 * kWordsBytes;
    const int shift = pair * Bits % 16;
    HalfWords moved = load<HalfWords>(word) >> shift;
    if (shift + Bits > 16) moved |= load<HalfWords>(word + kWordsBytes) << (16 - shift);
    return shift + Bits == 16 ? (Words)moved : (Words)moved & largest_level(Bits) * 0x10001;
  }
}

// A shift and a mask give the bytes of two pairs that lie this far apart.
constexpr int pair_distance(int bits) { return bits == 8 ? 1 : bits == 2 ? 4 : 2; }
constexpr int first_pair(int bits, int quad) {
  return quad + quad / pair_distance(bits) * pair_distance(bits);
}
// The input whose code `quad_of` puts into this byte of a run.
constexpr int input_of_byte(int bits, int byte) {
  return 2 * (first_pair(bits, byte / 4) + byte % 2 * pair_distance(bits)) + byte / 2 % 2;
}

// Four codes in each lane, a byte each.
template <int Bits>
ACCEL_INLINE Words quad_of(const uint8_t* words, int quad) {
  if constexpr (Bits == kFloat4) {
    return shuffle_bytes(splat_run(kFloat4Levels), quad_of<4>(words, quad));
  } else if constexpr (Bits == 3) {
    return nibbles_of_three(words, quad / 2) >> quad % 2 * 4 & 0x07070707;
  } else if constexpr (Bits == 6) {
    const int pair = first_pair(Bits, quad);
    return pair_of<Bits>(words, pair) | pair_of<Bits>(words, pair + pair_distance(Bits)) << 8;
  } else {
    const Words word = load<Words>(words + quad * Bits / 8 * kWordsBytes);
    return word >> quad * Bits % 8 & largest_level(Bits) * 0x01010101u;
  }
}

// A code's value is zero + step * code.
struct Line {
  Vec step, zero;
};

// A scale of one byte with a sign is read as the float16 that has its fraction and exponent bits.
template <int FractionBits>
ACCEL_INLINE Line small_float_line(const Packed& panel, int group, int output) {
  typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
  constexpr uint16_t kKept = 0x8000 | 0x7f << (10 - FractionBits);
  const Halves codes = load_int8<Halves>(panel.scales + ptrdiff_t{group} * kPanelOutputs + output);
  const Halves halves = codes << (10 - FractionBits) & kKept;
  const Vec step = load_float16(&halves) * panel.unit;
  return {step, step * -panel.centre};
}

ACCEL_INLINE Line line_of(const Packed& panel, int group, int output) {
  if (panel.type == kSignedCodes) return small_float_line<4>(panel, group, output);
  if (panel.type == kFloat4Codes) return small_float_line<3>(panel, group, output);
  if (panel.type == kScaledCodes) {
    const Words codes = load_uint8(panel.scales + group * kPanelOutputs + output);
    const Vec step = (Vec)((codes << 19) + (127 << 23)) * panel.unit;
    return {step, step * -panel.centre};
  }
  const uint8_t* low = panel.scales + 2 * (2 * group * kPanelOutputs + output);
  const Vec step = load_float16(low + 2 * kPanelOutputs) * panel.unit;
  return {step, load_float16(low) + step * 0.5f};
}

void read_packed_row(const Packed& panel, int output, int inputs, float* out) {
  const int lane = output % kLanes, first = output - lane;
  const uint8_t* words = words_of(panel, first);
  with_bits(panel, [&](auto bits) {
    constexpr int kBits = decltype(bits)::value, kStep = whole_runs(kBits) * kInputRun;
    for (int start = 0; start < inputs; start += kStep, words += tile_bytes_of(kBits, kStep)) {
      const Line line = line_of(panel, start / panel.group, first);
      float run[kStep];
      ACCEL_UNROLL for (int pair = 0; pair < kStep / 2; ++pair) {
        const uint32_t both = pair_of<kBits>(words, pair)[lane];
        run[2 * pair] = (both & 0xffff) * line.step[lane] + line.zero[lane];
        run[2 * pair + 1] = (both >> 16) * line.step[lane] + line.zero[lane];
      }
      __builtin_memcpy(out + start, run, 4 * lesser(kStep, inputs - start));
    }
  });
}
