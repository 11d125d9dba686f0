// The linear layer's inner loops on packed weights: the choice between the two products.

// Calls bytes(Constant<bits>) or pairs(Constant<bits>). Where bytes do not fit the groups, or would
// saturate, pairs hold the same 8-bit activations.
template <class Bytes, class Pairs>
ACCEL_INLINE void with_product(const Packed& panel, Bytes bytes, Pairs pairs) {
  with_bits(panel, [&](auto bits) {
    constexpr int kBits = decltype(bits)::value;
    if constexpr (safe_quads(kBits) > 0) {
      if (panel.activation_bits == 8 && panel.group % step_inputs(kBits) == 0) return bytes(bits);
    }
    pairs(bits);
  });
}

void round_row(const float* x, int padded, const Packed& panel, int rows, int row, void* block) {
  with_product(
      panel,
      [&](auto bits) { round_to_bytes<decltype(bits)::value>(x, padded, panel, rows, row, block); },
      [&](auto) { round_to_pairs(x, padded, panel, rows, row, {block, rows, padded}); });
}

void multiply_packed(void* block, int rows, const Packed& panel, int groups, float* out) {
  __builtin_memset(out, 0, sizeof(float) * rows * kPanelOutputs);
  with_product(
      panel,
      [&](auto bits) { multiply_bytes<decltype(bits)::value>(block, rows, panel, groups, out); },
      [&](auto bits) {
        const PairBlock pairs(block, rows, groups * panel.group);
        multiply_pairs<decltype(bits)::value>(pairs, rows, panel, groups, out);
      });
}
