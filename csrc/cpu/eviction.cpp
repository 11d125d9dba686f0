// Chooses the tokens that each head keeps, and closes the gaps in its pages.
#include <cstring>

#include "row_mover.h"

namespace {

int select_row(const Kernels& kernels, const float* priorities, int size, int count,
               float threshold, int32_t* order) {
  const int padded = round_up(size, kMaxLanes);
  uint32_t* keys = scratch<uint32_t>(padded);
  std::transform(priorities, priorities + size, keys, rank_of);
  std::fill(keys + size, keys + padded, 0);
  const uint32_t least = rank_of(threshold);
  const int kept = std::min<int>(
      count, std::count_if(keys, keys + size, [&](uint32_t k) { return k >= least; }));
  const uint32_t cut = kernels.find_cut(keys, padded, kept);
  int ties = kept - std::count_if(keys, keys + size, [&](uint32_t k) { return k > cut; });
  for (int i = size - 1; i >= 0; --i) keys[i] = keys[i] > cut || (keys[i] == cut && ties-- > 0);

  for (int place = 0, mover = kept; place < size; ++place) {
    order[place] = place;
    if (place >= kept || keys[place]) continue;
    while (!keys[mover]) ++mover;
    order[place] = mover++;
  }
  return kept;
}

struct Survivors {
  const int32_t* order;
  int start, candidates, kept, tail;
};

void compact_pool(const Store& store, const Storage& storage, bool holds_keys, int head,
                  const Survivors& s, bool moves_tail) {
  const RowMover move(storage.pool.codec, storage.dim, holds_keys);
  for (int place = 0; place < s.kept + (moves_tail ? s.tail : 0); ++place) {
    const int to = s.start + place;
    const int from = s.start + (place < s.kept ? s.order[place] : place - s.kept + s.candidates);
    if (from == to) continue;
    move(store.pool_page(storage, 0, head, from), from % kPageTokens,
         store.pool_page(storage, 0, head, to), to % kPageTokens);
  }
}

void shift_residual(const Store& store, const Storage& storage, bool holds_keys, int head,
                    const Survivors& s) {
  const RowMover move(storage.residual.codec, storage.dim, holds_keys);
  const int64_t bytes = page_bytes(storage.residual.codec, storage.dim);
  uint8_t* before = scratch<uint8_t>(bytes * store.layer.residual_pages);
  std::memcpy(before, store.residual_page(storage, 0, head, 0), bytes * store.layer.residual_pages);
  for (int i = std::max(0, s.tail - store.residual_capacity()); i < s.tail; ++i) {
    const int from = store.residual_slot(s.start + s.candidates + i);
    const int to = store.residual_slot(s.start + s.kept + i);
    move(before + from / kPageTokens * bytes, from % kPageTokens,
         store.residual_page(storage, 0, head, to), to % kPageTokens);
  }
}

}  // namespace

const char* accel_select(int64_t backend, Span priorities, int64_t count, float threshold,
                         Span order, Span kept) {
  return guarded([&] {
    const int64_t rows = kept.bytes / 4, size = rows ? order.bytes / 4 / rows : 0;
    require(count >= 0 && count <= size && size < (1 << 29), "the count is out of range");
    const float* in = elements<float>(priorities, rows * size, "priorities");
    int32_t* orders = elements<int32_t>(order, rows * size, "the order");
    int32_t* counts = elements<int32_t>(kept, rows, "the counts");
    const Kernels& kernels = kernels_of(backend);
    for_each_task(rows, thread_count(), [&](int64_t row, int) {
      counts[row] =
          select_row(kernels, in + row * size, size, count, threshold, orders + row * size);
    });
  });
}

const char* accel_compact(const Layer* layer, const Batch* batch, Span order, Span kept,
                          int64_t tail, int64_t moves_tail) {
  return guarded([&] {
    const Store store(*layer, *batch);
    require(batch->sequences == 1 && !layer->window && !layer->drift.bytes,
            "it takes one sequence, with no sliding window or drift");
    const int64_t size = order.bytes / 4 / layer->heads;
    const int32_t* orders = elements<int32_t>(order, layer->heads * size, "the order");
    const int32_t* counts = elements<int32_t>(kept, layer->heads, "the counts");
    std::vector<Survivors> heads;
    for (int head = 0; head < layer->heads; ++head) {
      const int length = store.length(0, head);
      require(tail >= 0 && tail <= length - size - layer->sinks, "the candidates reach the sinks");
      require(counts[head] >= 0 && counts[head] <= size, "a count is out of range");
      const Survivors s{orders + head * size, int(length - tail - size), int(size), counts[head],
                        int(tail)};
      for (int place = 0; place < s.kept; ++place)
        require(s.order[place] >= place && s.order[place] < size, "the order is out of range");
      store.check_pages(0, head, s.start, length);
      heads.push_back(s);
    }
    for_each_task(store.storages() * layer->heads, thread_count(), [&](int64_t task, int) {
      const bool holds_keys = task < layer->heads;
      const int head = task % layer->heads;
      const Storage& storage = holds_keys ? layer->keys : layer->values;
      if (heads[head].kept == size) return;
      compact_pool(store, storage, holds_keys, head, heads[head], moves_tail);
      if (layer->residual_pages) shift_residual(store, storage, holds_keys, head, heads[head]);
    });
  });
}
