// Copies a token's stored row from one slot to another.
#pragma once

#include <cstring>

#include "store.h"

// A row's bytes lie in equally spaced pieces. See kvcache/quantization/layout.py.
class RowMover {
 public:
  RowMover(const Codec& codec, int dim, bool holds_keys)
      : bytes_(dim * codec.bits / 8),
        scales_(has_codes(codec) ? 1 + !!codec.affine : 0),
        piece_(holds_keys ? (codec.bits < 8 ? 4 : codec.bits / 8) : (codec.bits < 8 ? 1 : bytes_)),
        together_(holds_keys ? kPageTokens : 4) {}

  void operator()(const uint8_t* source, int from, uint8_t* target, int to) const {
    const uint8_t* in = source + start(from);
    uint8_t* out = target + start(to);
    if (piece_ == 1) {
      copy<1>(in, out);
    } else if (piece_ == 2) {
      copy<2>(in, out);
    } else if (piece_ == 4) {
      copy<4>(in, out);
    } else {
      std::memcpy(out, in, bytes_);
    }
    for (int s = 0; s < scales_; ++s) {
      const int at = kPageTokens * (bytes_ + 2 * s);
      std::memcpy(target + at + 2 * to, source + at + 2 * from, 2);
    }
  }

 private:
  int start(int slot) const {
    return (slot - slot % together_) * bytes_ + slot % together_ * piece_;
  }

  template <int Piece>
  void copy(const uint8_t* in, uint8_t* out) const {
    const int end = bytes_ * together_, step = Piece * together_;
    for (int at = 0; at < end; at += step) std::memcpy(out + at, in + at, Piece);
  }

  const int bytes_, scales_, piece_, together_;
};
