// The page write: centre, transform, scale and pack each new row, into the pool and the residual
// window. kvcache/quantization/codecs.py gives the formulas and kvcache/quantization/layout.py the
// byte order.
#include <cmath>
#include <cstring>

#include "store.h"

namespace {

// Steps, in units of the row's rms, that suit a Gaussian row.
constexpr float kStep2Bits = 0.996f, kStep4Bits = 0.335f;
constexpr float kTiny = 1e-30f;

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

uint16_t to_bfloat16(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  return std::isnan(x) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

float rounded(float x) { return bit_cast<float>(uint32_t{to_bfloat16(x)} << 16); }

// Eight partial results let the compiler use vectors without reordering a float sum.
float dot(const float* a, const float* b, int dim) {
  float lanes[8] = {};
  for (int c = 0; c < dim; c += 8) {
    for (int lane = 0; lane < 8; ++lane) lanes[lane] += a[c + lane] * b[c + lane];
  }
  return ((lanes[0] + lanes[4]) + (lanes[1] + lanes[5])) +
         ((lanes[2] + lanes[6]) + (lanes[3] + lanes[7]));
}

struct Quantized {
  int32_t codes[kMaxHeadDim];
  float scale, offset;

  // codes = floor((x - origin) / step + start), kept within the levels. NaN becomes zero.
  void cut(const float* x, int dim, float origin, float step, float start, float top) {
    const float inverse = 1 / std::max(step, kTiny);
    for (int c = 0; c < dim; ++c) {
      const float level = (x[c] - origin) * inverse + start;
      const float above = level > 0 ? level : 0;
      codes[c] = static_cast<int32_t>(above < top ? above : top);
    }
  }

  void symmetric(const float* x, int dim, int bits) {
    const float top = (1 << bits) - 1;
    if (bits == 8) {
      float peak = 0;
      for (int c = 0; c < dim; ++c) peak = std::max(peak, std::fabs(x[c]));
      scale = rounded(peak / 127);
      return cut(x, dim, 0, scale, 128, top);
    }
    const float squares = dot(x, x, dim);
    cut(x, dim, 0, (bits == 2 ? kStep2Bits : kStep4Bits) * std::sqrt(squares / dim), (top + 1) / 2,
        top);
    float levels[kMaxHeadDim];
    for (int c = 0; c < dim; ++c) levels[c] = codes[c] - top / 2;
    scale = squares / std::max(dot(x, levels, dim), kTiny);
  }

  void affine(const float* x, int dim, int bits, double clip) {
    const auto extremes = std::minmax_element(x, x + dim);
    float low = *extremes.first, high = *extremes.second;
    if (clip < 1) {
      // As integers, magnitudes keep their order and NaN cannot upset the selection.
      uint32_t sizes[kMaxHeadDim];
      for (int c = 0; c < dim; ++c) sizes[c] = bit_cast<uint32_t>(std::fabs(x[c]));
      const int rank = static_cast<int>(clip * dim);
      std::nth_element(sizes, sizes + rank, sizes + dim);
      const float limit = bit_cast<float>(sizes[rank]);
      low = std::min(std::max(low, -limit), limit);
      high = std::min(std::max(high, -limit), limit);
    }
    const float top = (1 << bits) - 1;
    offset = rounded(low);
    scale = rounded(std::max(high - offset, 0.f) / top);
    cut(x, dim, offset, scale, 0.5f, top);
  }
};

template <int Bits>
void pack_narrow(const int32_t* codes, int dim, bool is_key, int slot, uint8_t* page) {
  constexpr int kFields = 8 / Bits;
  const int columns = dim / kFields;
  for (int column = 0; column < columns; ++column) {
    const int32_t* first = codes + (is_key ? column / 4 * 4 * kFields + column % 4 : column);
    int byte = 0;
    for (int field = 0; field < kFields; ++field) {
      byte |= first[field * (is_key ? 4 : columns)] << field * Bits;
    }
    page[is_key ? (column / 4 * kPageTokens + slot) * 4 + column % 4
                : (slot / 4 * columns + column) * 4 + slot % 4] = byte;
  }
}

template <class T, class Source, class Convert>
void put_wide(const Source* row, int dim, bool is_key, int slot, uint8_t* page, Convert convert) {
  T* first = reinterpret_cast<T*>(page) + (is_key ? slot : slot * dim);
  const int stride = is_key ? kPageTokens : 1;
  for (int c = 0; c < dim; ++c) first[c * stride] = convert(row[c]);
}

void put_row(const float* row, int dim, const Codec& codec, bool is_key, int slot, uint8_t* page) {
  auto same = [](auto value) { return value; };
  if (codec.bits == 32) return put_wide<float>(row, dim, is_key, slot, page, same);
  if (codec.bits == 16) return put_wide<uint16_t>(row, dim, is_key, slot, page, to_bfloat16);

  Quantized result;
  if (codec.affine) {
    result.affine(row, dim, codec.bits, codec.clip);
  } else {
    result.symmetric(row, dim, codec.bits);
  }
  if (codec.bits == 8) put_wide<uint8_t>(result.codes, dim, is_key, slot, page, same);
  if (codec.bits == 4) pack_narrow<4>(result.codes, dim, is_key, slot, page);
  if (codec.bits == 2) pack_narrow<2>(result.codes, dim, is_key, slot, page);
  uint16_t* scales = reinterpret_cast<uint16_t*>(page + code_bytes(codec, dim));
  scales[slot] = to_bfloat16(result.scale);
  if (codec.affine) scales[kPageTokens + slot] = to_bfloat16(result.offset);
}

void write_head(const Kernels& kernels, const Store& store, bool is_key, const float* rows,
                int64_t sequence, int64_t head) {
  const Layer& layer = store.layer;
  const Storage& storage = is_key ? layer.keys : layer.values;
  const HeadBasis basis = store.basis(storage, head);
  const int dim = storage.dim, start = store.length(sequence, head);
  const int end = start + store.new_tokens(sequence);
  for (int position = start; position < end; ++position) {
    // Rows that this same call would overwrite are left out.
    const bool to_pool = end - position <= store.capacity();
    const bool to_residual = layer.residual_pages && (position < layer.sinks ||
                                                      end - position <= store.residual_capacity());
    if (!to_pool && !to_residual) continue;

    const float* row =
        rows + ((store.first_token(sequence) + position - start) * layer.heads + head) * dim;
    float centred[kMaxHeadDim], rotated[kMaxHeadDim];
    if (basis.mean) {
      for (int c = 0; c < dim; ++c) centred[c] = row[c] - basis.mean[c];
      row = centred;
    }
    if (basis.encode) {
      kernels.times(row, basis.encode, dim, rotated);
      row = rotated;
    }
    // A tree's token takes the drift of the position that it will have if it is accepted.
    const DriftLine line = store.drift(sequence, start + store.depth(sequence, position - start));
    if (is_key && line.slope) {
      const float *before = store.drift_row(head, line.steps[0]),
                  *after = store.drift_row(head, line.steps[1]);
      for (int c = 0; c < dim; ++c)
        centred[c] = row[c] - (before[c] + line.share * (after[c] - before[c]));
      row = centred;
    }
    if (to_pool) {
      put_row(row, dim, storage.pool.codec, is_key, position % kPageTokens,
              store.pool_page(storage, sequence, head, position));
    }
    if (to_residual) {
      const int slot = store.residual_slot(position);
      put_row(row, dim, storage.residual.codec, is_key, slot % kPageTokens,
              store.residual_page(storage, sequence, head, slot));
    }
  }
}

}  // namespace

const char* accel_write(int64_t backend, const Layer* layer, const Batch* batch, Span keys,
                        Span values) {
  return guarded([&] {
    const Kernels& kernels = kernels_of(backend);
    const Store store(*layer, *batch);
    const int64_t heads = layer->heads, count = store.tokens() * heads, parts = store.storages();
    const float* rows[2] = {elements<float>(keys, count * layer->keys.dim, "keys"),
                            elements<float>(values, count * layer->values.dim, "values")};
    for (int64_t row = 0; row < batch->sequences * heads; ++row) {
      const int64_t sequence = row / heads, head = row % heads,
                    start = store.length(sequence, head);
      const int64_t end = start + store.new_tokens(sequence);
      store.check_pages(sequence, head, std::max(start, end - store.capacity()), end);
    }
    for_each_task(batch->sequences * heads * parts, thread_count(), [&](int64_t task, int) {
      const int64_t part = task % parts, row = task / parts;
      write_head(kernels, store, part == 0, rows[part], row / heads, row % heads);
    });
  });
}
