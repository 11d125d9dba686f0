// Counts what follows short contexts, and predicts from that. The contract and the reference are in
// drafters/ngram/counts.py.
#include <cmath>

#include "largest.h"
#include "runtime.h"

namespace {

constexpr int kContextTokens = 6, kCells = 6, kChanceBits = 10, kCountBits = 16;
constexpr int kCertain = (1 << kChanceBits) - 1, kWays = 4, kFullCount = 16, kMemory = 8;
constexpr int kMaxPatterns = 16;
constexpr uint64_t kFactor = 0x9E3779B97F4A7C15;

enum Kind { kText, kOwn, kShared, kTable, kKinds };

struct Entry {
  uint64_t head;
  uint32_t cells[kCells];

  uint64_t key() const { return head >> kCountBits; }
  int count() const { return head & ((1 << kCountBits) - 1); }
};

uint64_t key_of(const int32_t* context, int pattern, bool is_text) {
  uint64_t hash = (2 * uint64_t(pattern) + is_text + 1) * kFactor;
  for (int lag = 0; lag < kContextTokens; ++lag) {
    if (!(pattern >> lag & 1)) continue;
    hash = (hash + static_cast<uint32_t>(context[kContextTokens - 1 - lag])) * kFactor;
    hash ^= hash >> 29;
  }
  return hash >> kCountBits;
}

// The entries of one kind, and the weight of each pattern in them.
class Entries {
 public:
  Entries(const Ngrams& ngrams, int64_t kind) : kind_(kind) {
    require(kind >= 0 && kind < kKinds, "unknown kind of entry");
    const Span span = kind == kTable ? ngrams.table : kind == kShared ? ngrams.shared : ngrams.own;
    size_ = span.bytes / sizeof(Entry);
    entries_ = elements<Entry>(span, size_, "the entries");
    require(kind == kTable || size_ % kWays == 0, "a hash table has a partial bucket");
    patterns_count_ = ngrams.patterns.bytes / 4;
    require(patterns_count_ <= kMaxPatterns, "there are too many patterns");
    patterns_ = elements<int32_t>(ngrams.patterns, patterns_count_, "the patterns");
    weights_ = elements<float>(ngrams.weights, kKinds * patterns_count_, "the weights") +
               kind * patterns_count_;
  }

  // Calls visit(entry, key, weight) for each pattern. The entry may be another context's.
  template <class Visit>
  void for_each(const int32_t* context, Visit visit) const {
    for (int p = 0; size_ && p < patterns_count_; ++p) {
      if (!weights_[p]) continue;
      const uint64_t key = key_of(context, patterns_[p], kind_ == kText);
      visit(place(key), key, weights_[p]);
    }
  }

 private:
  Entry& place(uint64_t key) const {
    if (kind_ == kTable) {
      return *std::partition_point(entries_, entries_ + size_ - 1,
                                   [&](const Entry& entry) { return entry.key() < key; });
    }
    Entry* first = entries_ + key % (size_ / kWays) * kWays;
    auto rank = [&](const Entry& entry) { return entry.key() == key ? -1 : entry.count(); };
    return *std::min_element(first, first + kWays,
                             [&](const Entry& a, const Entry& b) { return rank(a) < rank(b); });
  }

  int64_t kind_, size_, patterns_count_;
  Entry* entries_;
  const int32_t* patterns_;
  const float* weights_;
};

// Sums by token, for so few that a search beats a map.
template <class T, int Most>
struct Sums {
  std::pair<T, int32_t> items[Most];
  int count = 0;

  void add(const uint32_t* cells, T weight) {
    for (int c = 0; c < kCells; ++c) {
      const int32_t token = cells[c] >> kChanceBits, chance = cells[c] & kCertain;
      if (!chance) continue;
      int at = 0;
      while (at < count && items[at].second != token) ++at;
      if (at == count) items[count++] = {0, token};
      items[at].first += weight * chance;
    }
  }
};

void add(Entry& entry, uint64_t key, const uint32_t* cells) {
  const int count = entry.key() == key ? entry.count() : 0, share = std::min(count + 1, kMemory);
  Sums<int, 2 * kCells> sums;
  if (count) sums.add(entry.cells, share - 1);
  sums.add(cells, 1);
  for (int i = 0; i < sums.count; ++i) sums.items[i].first /= share;
  for (int c = 0; c < kCells; ++c) {
    entry.cells[c] = 0;
    if (c >= sums.count) continue;
    std::iter_swap(sums.items + c, std::max_element(sums.items + c, sums.items + sums.count));
    const auto [chance, token] = sums.items[c];
    if (chance) entry.cells[c] = static_cast<uint32_t>(token) << kChanceBits | chance;
  }
  entry.head = key << kCountBits | std::min(count + 1, kFullCount);
}

}  // namespace

const char* accel_ngram_digest(Span logits, float temperature, Span cells) {
  return guarded([&] {
    const int64_t rows = cells.bytes / (4 * kCells), columns = rows ? logits.bytes / 4 / rows : 0;
    require(!rows || (columns > 0 && columns < 1 << 21), "the vocabulary is out of range");
    const float* in = elements<float>(logits, rows * columns, "the logits");
    int32_t* out = elements<int32_t>(cells, rows * kCells, "the cells");
    std::fill_n(out, rows * kCells, 0);
    for_each_task(rows, thread_count(), [&](int64_t row, int) {
      const int count = std::min<int64_t>(kCells, columns);
      Candidate best[kCells];
      float weights[kCells], total = 0;
      sort_largest(in + row * columns, columns, count, best);
      for (int c = 0; c < count; ++c)
        total += weights[c] = std::exp((best[c].first - best[0].first) / temperature);
      for (int c = 0; c < count && total >= 1; ++c) {
        if (const int chance = weights[c] / total * kCertain)
          out[row * kCells + c] = best[c].second << kChanceBits | chance;
      }
    });
  });
}

const char* accel_ngram_add(const Ngrams* ngrams, int64_t kind, Span contexts, Span cells) {
  return guarded([&] {
    require(kind != kTable, "a sorted table cannot grow");
    const Entries entries(*ngrams, kind);
    const int64_t rows = cells.bytes / (4 * kCells);
    const int32_t* context = elements<int32_t>(contexts, rows * kContextTokens, "the contexts");
    const uint32_t* next = elements<uint32_t>(cells, rows * kCells, "the cells");
    for (int64_t row = 0; row < rows; ++row, context += kContextTokens, next += kCells)
      entries.for_each(context, [&](Entry& entry, uint64_t key, float) { add(entry, key, next); });
  });
}

const char* accel_ngram_predict(const Ngrams* ngrams, Span context, Span tokens, Span chances) {
  return guarded([&] {
    const int32_t* latest = elements<int32_t>(context, kContextTokens, "the context");
    int32_t* chosen = elements<int32_t>(tokens, kCells, "the tokens");
    float* shares = elements<float>(chances, kCells, "the chances");
    Sums<float, kKinds * kMaxPatterns * kCells> sums;
    float total = 1;
    for (int kind = 0; kind < kKinds; ++kind) {
      Entries(*ngrams, kind).for_each(latest, [&](const Entry& entry, uint64_t key, float weight) {
        if (entry.key() != key) return;
        weight *= std::sqrt(static_cast<float>(std::min(entry.count(), kFullCount)));
        total += weight;
        sums.add(entry.cells, weight / kCertain);
      });
    }
    const int count = std::min(kCells, sums.count);
    std::partial_sort(sums.items, sums.items + count, sums.items + sums.count,
                      [](const auto& a, const auto& b) {
                        return a.first > b.first || (a.first == b.first && a.second < b.second);
                      });
    std::fill_n(shares, kCells, 0.f);
    for (int c = 0; c < count; ++c)
      chosen[c] = sums.items[c].second, shares[c] = sums.items[c].first / total;
  });
}
