// The largest few of many logits.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>

using Candidate = std::pair<float, int64_t>;

// The `count` largest logits, as a heap. Most chunks lie wholly below the heap's minimum.
inline void find_largest(const float* logits, int64_t outputs, int64_t count, Candidate* heap) {
  constexpr int64_t kStretch = 32;
  for (int64_t id = 0; id < count; ++id) heap[id] = {-std::numeric_limits<float>::infinity(), id};
  std::make_heap(heap, heap + count, std::greater<>());
  for (int64_t first = 0; first < outputs; first += kStretch) {
    const int64_t last = std::min(first + kStretch, outputs);
    int above = 0;
    for (int64_t id = first; id < last; ++id) above += logits[id] > heap->first;
    for (int64_t id = first; above && id < last; ++id) {
      if (!(logits[id] > heap->first)) continue;
      std::pop_heap(heap, heap + count, std::greater<>());
      heap[count - 1] = {logits[id], id};
      std::push_heap(heap, heap + count, std::greater<>());
    }
  }
}

// The same, from the largest down. Of equal ones, the first comes first.
inline void sort_largest(const float* logits, int64_t outputs, int64_t count, Candidate* found) {
  find_largest(logits, outputs, count, found);
  std::partial_sort(found, found + count, found + count,
                    [](const Candidate& a, const Candidate& b) {
                      return a.first > b.first || (a.first == b.first && a.second < b.second);
                    });
}
