// Keeps one path of each verified tree. The contract is in kvcache/kernels/paths.py.
#include "row_mover.h"

namespace {

void keep_path(const Store& store, bool holds_keys, int64_t sequence, int64_t head,
               const int32_t* path) {
  const Storage& storage = holds_keys ? store.layer.keys : store.layer.values;
  const RowMover in_pool(storage.pool.codec, storage.dim, holds_keys);
  const RowMover in_residual(storage.residual.codec, storage.dim, holds_keys);
  for (int depth = 0; depth < store.new_tokens(sequence); ++depth) {
    if (path[depth] == depth) continue;
    int from = store.length(sequence, head) + path[depth];
    int to = store.length(sequence, head) + depth;
    in_pool(store.pool_page(storage, sequence, head, from), from % kPageTokens,
            store.pool_page(storage, sequence, head, to), to % kPageTokens);
    if (!store.layer.residual_pages) continue;
    from = store.residual_slot(from), to = store.residual_slot(to);
    in_residual(store.residual_page(storage, sequence, head, from), from % kPageTokens,
                store.residual_page(storage, sequence, head, to), to % kPageTokens);
  }
}

void check_paths(const Store& store, const int32_t* paths) {
  for (int64_t s = 0; s < store.batch.sequences; ++s, paths += kMaxTreeTokens) {
    const int count = store.new_tokens(s);
    require(count <= kMaxTreeTokens, "a tree has more than 32 tokens");
    for (int depth = 0; depth < count; ++depth)
      require(paths[depth] >= depth && paths[depth] < count, "a path is out of range");
    for (int64_t head = 0; head < store.layer.heads; ++head)
      store.check_pages(s, head, store.length(s, head), store.length(s, head) + count);
  }
}

}  // namespace

const char* accel_keep_paths(const Layer* const* layers, const Batch* const* batches, int64_t count,
                             Span paths) {
  return guarded([&] {
    std::vector<Store> stores;
    const int32_t* all = nullptr;
    for (int64_t index = 0; index < count; ++index) {
      const Store& store = stores.emplace_back(*layers[index], *batches[index]);
      all = elements<int32_t>(paths, store.batch.sequences * kMaxTreeTokens, "the paths");
      check_paths(store, all);
    }
    for_each_task(count, thread_count(), [&](int64_t index, int) {
      const Store& store = stores[index];
      for (int64_t s = 0; s < store.batch.sequences; ++s) {
        for (int64_t head = 0; head < store.layer.heads; ++head) {
          for (int part = 0; part < store.storages(); ++part)
            keep_path(store, part == 0, s, head, all + s * kMaxTreeTokens);
        }
      }
    });
  });
}
