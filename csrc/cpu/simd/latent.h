// Copies a page of keys into the layout of values, for a latent that serves as both.

// [dim][token] to [token][dim], in squares of 16-byte runs.
template <class T>
void transpose_elements(const uint8_t* page, int dim, uint8_t* out) {
  typedef T Run __attribute__((vector_size(16)));
  constexpr int kSide = 16 / sizeof(T), kHalf = kSide / 2;
  for (int c = 0; c < dim; c += kSide) {
    for (int token = 0; token < kPageTokens; token += kSide) {
      Run runs[kSide], next[kSide];
      ACCEL_UNROLL for (int r = 0; r < kSide; ++r) runs[r] =
          load<Run>(page + ((c + r) * kPageTokens + token) * sizeof(T));
      // Each round of interleaving rotates an element's index by one bit.
      ACCEL_UNROLL for (int done = 1; done < kSide; done *= 2) {
        ACCEL_UNROLL for (int r = 0; r < kSide; ++r) {
          Run mixed = {};
          ACCEL_UNROLL for (int i = 0; i < kSide; ++i) mixed[i] =
              runs[r / 2 + i % 2 * kHalf][r % 2 * kHalf + i / 2];
          next[r] = mixed;
        }
        ACCEL_UNROLL for (int r = 0; r < kSide; ++r) runs[r] = next[r];
      }
      ACCEL_UNROLL for (int r = 0; r < kSide; ++r)
          store(out + ((token + r) * dim + c) * sizeof(T), runs[r]);
    }
  }
}

// [word][token][4] to [token / 4][word][4][token % 4].
void transpose_words(const uint8_t* page, int words, uint8_t* out) {
  typedef uint8_t Run __attribute__((vector_size(16)));
  for (int quad = 0; quad < kPageTokens / 4; ++quad) {
    for (int word = 0; word < words; ++word, out += 16) {
      const Run tokens = load<Run>(page + (word * kPageTokens + 4 * quad) * 4);
      Run columns = {};
      ACCEL_UNROLL for (int i = 0; i < 16; ++i) columns[i] = tokens[i % 4 * 4 + i / 4];
      store(out, columns);
    }
  }
}

// Narrow codes stay in their bytes, so field f of column c is the keys' channel, not the values'.
void keys_as_values(const uint8_t* page, const Codec& codec, int dim, uint8_t* out) {
  if (codec.bits == 32) return transpose_elements<uint32_t>(page, dim, out);
  if (codec.bits == 16) return transpose_elements<uint16_t>(page, dim, out);
  if (codec.bits == 8) {
    transpose_elements<uint8_t>(page, dim, out);
  } else {
    transpose_words(page, dim * codec.bits / 32, out);
  }
  const int codes = kPageTokens * dim * codec.bits / 8;
  __builtin_memcpy(out + codes, page + codes, 2 * kPageTokens * (codec.affine ? 2 : 1));
}
