#include "store.h"

#include <cstring>

namespace {

// Keeps sums of positions within 32 bits.
constexpr int64_t kMaxPosition = 1 << 29;

bool within(int64_t value, int64_t low, int64_t high) { return value >= low && value <= high; }

void check_codec(const Codec& codec) {
  const int64_t bits = codec.bits;
  require(bits == 2 || bits == 4 || bits == 8 || bits == 16 || bits == 32, "unknown page width");
  require(codec.clip > 0 && codec.clip <= 1, "the clip ratio must lie in (0, 1]");
}

}  // namespace

Store::Store(const Layer& layer, const Batch& batch) : layer(layer), batch(batch) {
  for (const int64_t dim : {layer.keys.dim, layer.values.dim}) {
    require(within(dim, 16, kMaxHeadDim) && dim % 16 == 0,
            "the head size must be a multiple of 16, at most 576");
  }
  require(layer.softcap >= 0, "the soft cap is out of range");
  require(!layer.is_latent || !std::memcmp(&layer.keys, &layer.values, sizeof(Storage)),
          "a latent's values must be its keys");
  require(within(layer.heads, 1, 4096) && within(batch.sequences, 0, 1 << 20) &&
              within(batch.columns, 1, kMaxPosition / kPageTokens),
          "the page table's shape is out of range");
  require(within(layer.sinks, 0, kMaxPosition) && within(layer.recent, 0, kMaxPosition) &&
              within(layer.window, 0, kMaxPosition) &&
              within(layer.residual_pages, 0, kMaxPosition / kPageTokens),
          "a window's size is out of range");
  require(layer.residual_pages ? residual_capacity() > layer.recent : !layer.sinks && !layer.recent,
          "the residual window is too small for the sinks and recent tokens");

  check_codec(layer.keys.pool.codec);
  pool_pages_ = layer.keys.pool.data.bytes / page_bytes(layer.keys.pool.codec, layer.keys.dim);
  check_codec(layer.keys.residual.codec);
  const int64_t residual_bytes =
      layer.heads * layer.residual_pages * page_bytes(layer.keys.residual.codec, layer.keys.dim);
  residual_count_ = residual_bytes ? layer.keys.residual.data.bytes / residual_bytes : 0;
  check_storage(layer.keys);
  check_storage(layer.values);
  drift_steps_ = layer.drift.bytes / (4 * layer.heads * layer.keys.dim);
  elements<float>(layer.drift, drift_steps_ * layer.heads * layer.keys.dim, "the drift");
  require(!drift_steps_ ||
              (drift_steps_ < 1 << 16 && within(layer.drift_pages, 1, kMaxPosition / kPageTokens) &&
               !layer.is_latent),
          "the drift does not fit");

  const int64_t rows = batch.sequences * layer.heads;
  table_ = elements<int32_t>(batch.table, rows * batch.columns, "the page table");
  lengths_ = elements<int32_t>(batch.lengths, rows, "lengths");
  offsets_ = elements<int32_t>(batch.offsets, batch.sequences + 1, "offsets");
  residual_starts_ = elements<int32_t>(batch.residual_starts, rows, "residual_starts");
  residuals_ = elements<int32_t>(batch.residuals, batch.sequences, "residuals");
  origins_ = optional_elements<int32_t>(batch.origins, batch.sequences, "origins");
  require(offsets_[0] == 0, "offsets must start at zero");
  for (int64_t s = 0; s < batch.sequences; ++s) {
    require(within(offsets_[s + 1], offsets_[s], kMaxPosition), "offsets must not fall");
    require(!origins_ || within(origins_[s], 0, kMaxPosition), "an origin is out of range");
    require(!layer.residual_pages || within(residuals_[s], 0, residual_count_ - 1),
            "the residual window of a sequence does not exist");
  }
  for (int64_t row = 0; row < rows; ++row) {
    require(within(lengths_[row], 0, kMaxPosition), "a length is out of range");
    require(within(residual_starts_[row], 0, kMaxPosition),
            "a residual window start is out of range");
  }
  ancestors_ = optional_elements<uint32_t>(batch.ancestors, tokens(), "ancestors");
  for (int64_t s = 0; ancestors_ && s < batch.sequences; ++s) check_tree(s);
}

void Store::check_tree(int64_t sequence) const {
  require(new_tokens(sequence) <= kMaxTreeTokens, "a tree has more than 32 tokens");
  for (int index = 0; index < new_tokens(sequence); ++index) {
    const uint32_t mask = ancestors(sequence, index);
    const int parent = mask ? 31 - __builtin_clz(mask) : index;
    require(index ? parent < index && mask == (ancestors(sequence, parent) | 1u << parent) : !mask,
            "the ancestors are not those of a tree");
  }
}

void Store::check_storage(const Storage& storage) const {
  check_codec(storage.pool.codec);
  check_codec(storage.residual.codec);
  elements<uint8_t>(storage.pool.data, pool_pages_ * page_bytes(storage.pool.codec, storage.dim),
                    "the pool");
  const int64_t residual_pages = residual_count_ * layer.heads * layer.residual_pages;
  elements<uint8_t>(storage.residual.data,
                    residual_pages * page_bytes(storage.residual.codec, storage.dim),
                    "the residual window");

  const Basis& basis = storage.basis;
  const int64_t square = storage.dim * storage.dim;
  const int64_t matrices = !basis.encode.bytes                ? 0
                           : basis.encode.bytes == 4 * square ? 1
                                                              : layer.heads;
  optional_elements<float>(basis.mean, layer.heads * storage.dim, "the mean");
  elements<float>(basis.encode, matrices * square, "the transform");
  elements<float>(basis.decode, matrices * square, "the inverse transform");
}

void Store::check_pages(int64_t sequence, int64_t head, int64_t from, int64_t to) const {
  if (from >= to) return;
  require(layer.window ? to - from <= capacity() : to <= capacity(),
          "a sequence is longer than its page table");
  for (int64_t position = from - from % kPageTokens; position < to; position += kPageTokens) {
    const int64_t id = page_id(sequence, head, position);
    if (!within(id, 0, pool_pages_ - 1)) {
      throw std::invalid_argument("page id " + std::to_string(id) + " is outside the pool of " +
                                  std::to_string(pool_pages_) + " pages");
    }
  }
}

HeadBasis Store::basis(const Storage& storage, int64_t head) const {
  // A span that holds one head's data is shared by all heads.
  auto of_head = [&](Span span, int64_t size) -> const float* {
    if (!span.bytes) return nullptr;
    return static_cast<const float*>(span.data) + (span.bytes == 4 * size ? 0 : head * size);
  };
  const int64_t square = storage.dim * storage.dim;
  return {of_head(storage.basis.mean, storage.dim), of_head(storage.basis.encode, square),
          of_head(storage.basis.decode, square)};
}
