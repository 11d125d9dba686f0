// Reads individual rows from the pages as floats. See kvcache/quantization/layout.py.
#include <cstring>
#include <utility>

#include "store.h"

namespace {

constexpr int64_t kRowsPerTask = 256, kRowsAhead = 3;

template <class T>
T at(const uint8_t* data, int index) {
  T value;
  std::memcpy(&value, data + index * sizeof(T), sizeof value);
  return value;
}

float bfloat16_at(const uint8_t* data, int index) {
  const uint32_t bits = uint32_t{at<uint16_t>(data, index)} << 16;
  return at<float>(reinterpret_cast<const uint8_t*>(&bits), 0);
}

template <int Bits>
void read_fields(const uint8_t* page, int slot, int dim, bool holds_keys, float* out) {
  constexpr int kFields = 8 / Bits, kTop = (1 << Bits) - 1;
  const int bytes = dim / kFields;
  // Both loops are written so that the compiler can vectorise them.
  for (int word = 0; holds_keys && word < bytes / 4; ++word) {
    const uint8_t* codes = page + (word * kPageTokens + slot) * 4;
    int32_t wide[4] = {codes[0], codes[1], codes[2], codes[3]};
    for (int f = 0; f < kFields; ++f)
      for (int i = 0; i < 4; ++i) out[(word * kFields + f) * 4 + i] = wide[i] >> f * Bits & kTop;
  }
  for (int f = 0; !holds_keys && f < kFields; ++f) {
    const uint8_t* words = page + slot / 4 * bytes * 4;
    const int shift = slot % 4 * 8 + f * Bits;
    for (int i = 0; i < bytes; ++i) out[f * bytes + i] = at<int32_t>(words, i) >> shift & kTop;
  }
}

void prefetch_row(const uint8_t* page, int slot, const Codec& codec, int dim, bool holds_keys) {
  const int bytes = dim * codec.bits / 8, piece = codec.bits < 8 ? 4 : codec.bits / 8;
  const int rows = codec.bits < 8 ? 4 : 1;
  const int start = holds_keys ? slot * piece : slot / rows * rows * bytes;
  const int end = holds_keys ? kPageTokens * bytes : start + rows * bytes;
  for (int at = start; at < end; at += holds_keys ? kPageTokens * piece : 64)
    __builtin_prefetch(page + at, 0, 2);
  if (has_codes(codec)) __builtin_prefetch(page + code_bytes(codec, dim) + 2 * slot, 0, 2);
}

void read_row(const uint8_t* page, int slot, const Codec& codec, int dim, bool holds_keys,
              float* out) {
  const int first = holds_keys ? slot : slot * dim, step = holds_keys ? kPageTokens : 1;
  if (codec.bits == 32) {
    for (int c = 0; c < dim; ++c) out[c] = at<float>(page, first + c * step);
  } else if (codec.bits == 16) {
    for (int c = 0; c < dim; ++c) out[c] = bfloat16_at(page, first + c * step);
  } else if (codec.bits == 8) {
    for (int c = 0; c < dim; ++c) out[c] = page[first + c * step];
  } else {
    (codec.bits == 4 ? read_fields<4> : read_fields<2>)(page, slot, dim, holds_keys, out);
  }
  if (!has_codes(codec)) return;
  const uint8_t* scales = page + code_bytes(codec, dim);
  const float scale = bfloat16_at(scales, slot);
  const float zero = codec.affine ? bfloat16_at(scales, kPageTokens + slot)
                                  : -0.5f * ((1 << codec.bits) - 1) * scale;
  for (int c = 0; c < dim; ++c) out[c] = out[c] * scale + zero;
}

}  // namespace

const char* accel_read(const Layer* layer, const Batch* batch, Span positions, int64_t fresh,
                       Span out) {
  return guarded([&] {
    const Store store(*layer, *batch);
    require(batch->sequences == 1 && !layer->window && !layer->drift.bytes,
            "it takes one sequence, with no sliding window or drift");
    const int64_t heads = layer->heads, width = layer->keys.dim + layer->values.dim,
                  count = positions.bytes / (4 * heads);
    require(count > 0, "there are no positions");
    const int32_t* places = elements<int32_t>(positions, heads * count, "positions");
    float* rows = elements<float>(out, count * heads * width, "the output");
    for (int head = 0; head < heads; ++head) {
      const auto [least, most] =
          std::minmax_element(places + head * count, places + (head + 1) * count);
      require(*least >= 0, "a position is out of range");
      store.check_pages(0, head, *least, int64_t{*most} + 1);
    }
    auto visit = [&](int64_t i, auto act) {
      const int head = i / count, position = places[i];
      const bool is_recent = position >= std::max<int64_t>(fresh, store.residual_start(0, head));
      const bool in_residual = layer->residual_pages && (position < layer->sinks || is_recent);
      const int slot = in_residual ? store.residual_slot(position) : position;
      for (const Storage* storage : {&layer->keys, &layer->values}) {
        const uint8_t* page = in_residual ? store.residual_page(*storage, 0, head, slot)
                                          : store.pool_page(*storage, 0, head, slot);
        act(page, slot % kPageTokens, (in_residual ? storage->residual : storage->pool).codec,
            storage->dim, storage == &layer->keys || layer->is_latent);
      }
    };
    for_each_task(ceil_div(heads * count, kRowsPerTask), thread_count(), [&](int64_t task, int) {
      const int64_t end = std::min(heads * count, (task + 1) * kRowsPerTask);
      for (int64_t i = task * kRowsPerTask; i < end; ++i) {
        if (i + kRowsAhead < end) visit(i + kRowsAhead, prefetch_row);
        float* row = rows + (i % count * heads + i / count) * width;
        visit(i, [&](const auto&... place) {
          read_row(place..., std::exchange(row, row + layer->keys.dim));
        });
      }
    });
  });
}
