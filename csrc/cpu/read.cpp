// Single rows out of the pages, as floats. See kvcache/layout.py.
#include <cstring>

#include "store.h"

namespace {

constexpr int64_t kRowsPerTask = 128;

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
  constexpr int kFields = 8 / Bits;
  const int bytes = dim / kFields;
  for (int i = 0; i < bytes; ++i) {
    const int byte = holds_keys ? page[(i / 4 * kPageTokens + slot) * 4 + i % 4]
                                : page[(slot / 4 * bytes + i) * 4 + slot % 4];
    for (int f = 0; f < kFields; ++f)
      out[holds_keys ? (i / 4 * kFields + f) * 4 + i % 4 : f * bytes + i] =
          byte >> f * Bits & ((1 << Bits) - 1);
  }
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
    require(batch->sequences == 1 && !layer->window,
            "it takes one sequence, with no sliding window");
    const int64_t heads = layer->heads, dim = layer->dim, count = positions.bytes / (4 * heads);
    require(count > 0, "there are no positions");
    const int32_t* places = elements<int32_t>(positions, heads * count, "positions");
    float* rows = elements<float>(out, count * heads * 2 * dim, "the output");
    for (int head = 0; head < heads; ++head) {
      const auto [least, most] =
          std::minmax_element(places + head * count, places + (head + 1) * count);
      require(*least >= 0, "a position is out of range");
      store.check_pages(0, head, *least, int64_t{*most} + 1);
    }
    for_each_task(ceil_div(heads * count, kRowsPerTask), thread_count(), [&](int64_t task, int) {
      for (int64_t i = task * kRowsPerTask; i < std::min(heads * count, (task + 1) * kRowsPerTask);
           ++i) {
        const int head = i / count, position = places[i];
        const bool is_recent = position >= std::max<int64_t>(fresh, store.ring_start(0, head));
        const bool in_ring = layer->ring_pages && (position < layer->sinks || is_recent);
        const int slot = in_ring ? store.ring_slot(position) : position;
        float* row = rows + (i % count * heads + head) * 2 * dim;
        for (const Side* side : {&layer->keys, &layer->values}) {
          const uint8_t* page = in_ring ? store.ring_page(*side, 0, head, slot)
                                        : store.pool_page(*side, 0, head, slot);
          const Codec& codec = (in_ring ? side->ring : side->pool).codec;
          read_row(page, slot % kPageTokens, codec, dim, side == &layer->keys, row);
          row += dim;
        }
      }
    });
  });
}
