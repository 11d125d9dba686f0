// A checked view of one layer's pages and one batch's tables, shared by writing and attention.
#pragma once

#include "runtime.h"

inline bool has_codes(const Codec& codec) { return codec.bits <= 8; }

inline int64_t code_bytes(const Codec& codec, int64_t dim) {
  return kPageTokens * dim * codec.bits / 8;
}

inline int64_t page_bytes(const Codec& codec, int64_t dim) {
  return code_bytes(codec, dim) + (has_codes(codec) ? 2 * kPageTokens * (codec.affine ? 2 : 1) : 0);
}

// One head's transform. The pointers are null where there is none.
struct HeadBasis {
  const float *mean, *encode, *decode;
};

class Store {
 public:
  Store(const Layer& layer, const Batch& batch);

  // Throws unless the table names a page of the pool for each position in [from, to).
  void check_pages(int64_t sequence, int64_t head, int64_t from, int64_t to) const;

  int64_t tokens() const { return offsets_[batch.sequences]; }
  int64_t first_token(int64_t sequence) const { return offsets_[sequence]; }
  int new_tokens(int64_t sequence) const { return offsets_[sequence + 1] - offsets_[sequence]; }
  bool is_tree() const { return ancestors_; }
  // In a tree, a bit for each of the sequence's new tokens that leads up to this one.
  uint32_t ancestors(int64_t sequence, int index) const {
    return ancestors_[offsets_[sequence] + index];
  }
  int depth(int64_t sequence, int index) const {
    return ancestors_ ? __builtin_popcount(ancestors(sequence, index)) : index;
  }
  int length(int64_t sequence, int64_t head) const {
    return lengths_[sequence * layer.heads + head];
  }
  int residual_start(int64_t sequence, int64_t head) const {
    return residual_starts_[sequence * layer.heads + head];
  }
  // A sliding-window layer wraps around its columns; any other stays within them.
  int64_t capacity() const { return batch.columns * kPageTokens; }
  // The residual window's first slots hold the sinks, and the recent tokens wrap around the rest.
  int residual_capacity() const { return layer.residual_pages * kPageTokens - layer.sinks; }
  int residual_slot(int position) const {
    return position < layer.sinks ? position
                                  : layer.sinks + (position - layer.sinks) % residual_capacity();
  }

  uint8_t* pool_page(const Storage& storage, int64_t sequence, int64_t head, int position) const {
    return page(storage.pool, storage.dim, page_id(sequence, head, position));
  }
  uint8_t* residual_page(const Storage& storage, int64_t sequence, int64_t head, int slot) const {
    const int64_t first = (residuals_[sequence] * layer.heads + head) * layer.residual_pages;
    return page(storage.residual, storage.dim, first + slot / kPageTokens);
  }
  HeadBasis basis(const Storage& storage, int64_t head) const;
  // What keys have had subtracted, for a page's worth of tokens from this one on.
  DriftLine drift(int64_t sequence, int token) const {
    if (!drift_steps_) return {};
    const int span = layer.drift_pages * kPageTokens, last = drift_steps_ - 1;
    const int position = token + (origins_ ? origins_[sequence] : 0), step = position / span;
    const float slope = 1.f / span;
    return {{std::min(step, last), std::min(step + 1, last), std::min(step + 2, last)},
            (position - step * span) * slope,
            slope};
  }
  const float* drift_row(int64_t head, int step) const {
    return static_cast<const float*>(layer.drift.data) +
           (step * layer.heads + head) * layer.keys.dim;
  }
  int drift_steps() const { return drift_steps_; }
  // A latent has only keys.
  int storages() const { return layer.is_latent ? 1 : 2; }

  const Layer& layer;
  const Batch& batch;

 private:
  int64_t page_id(int64_t sequence, int64_t head, int64_t position) const {
    return table_[(sequence * layer.heads + head) * batch.columns +
                  position / kPageTokens % batch.columns];
  }
  uint8_t* page(const Pages& pages, int64_t dim, int64_t id) const {
    return static_cast<uint8_t*>(pages.data.data) + id * page_bytes(pages.codec, dim);
  }
  void check_storage(const Storage& storage) const;
  void check_tree(int64_t sequence) const;

  const int32_t *table_, *lengths_, *offsets_, *residual_starts_, *residuals_, *origins_;
  const uint32_t* ancestors_;
  int64_t pool_pages_, residual_count_, drift_steps_;
};
