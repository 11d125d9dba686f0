// Attention straight on pages. A task takes one KV head, a block of its query rows and a range
// of its pages, so a page is read once for all the query heads that share it. The thread that
// finishes a block's last range merges them, which needs no second parallel region.
#include <cmath>
#include <limits>
#include <memory>
#include <numeric>

#include "row_mover.h"

namespace {

constexpr int kRowsPerBlock = 128;
// A split pays for its own query transform, about the cost of two pages.
constexpr int kMinPagesPerSplit = 16;
constexpr int kTasksPerThread = 8;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

enum Tier { kSinks, kRecent, kPool };

struct Range {
  int from, to;
};

struct Block {
  int64_t sequence, head;
  int first_row, rows;  // a row is one query head of one new token
  int splits;
  int64_t partials;  // where its splits write their results
};

struct Task {
  int64_t block;
  int split;
};

// A distinct type, so that it gets scratch memory of its own.
struct DriftLogit {
  float value;
};

class Attention {
 public:
  Attention(const Kernels& kernels, const Store& store, Span queries, int64_t group, float scale,
            bool written, Span out, Span log_sums)
      : kernels_(kernels),
        store_(store),
        layer_(store.layer),
        key_dim_(layer_.keys.dim),
        value_dim_(layer_.values.dim),
        group_(group),
        scale_(scale),
        written_(written) {
    require(group >= 1 && group <= 4096 && store.tokens() * group < (1 << 30),
            "the number of query heads is out of range");
    const int64_t rows = store.tokens() * layer_.heads * group;
    queries_ = elements<float>(queries, rows * key_dim_, "queries");
    out_ = elements<float>(out, rows * value_dim_, "the output");
    log_sums_ = optional_elements<float>(log_sums, rows, "log_sums");
  }

  void run() {
    const int threads = thread_count();
    std::vector<Block> blocks = checked_blocks();
    std::vector<Task> tasks;
    int64_t partial_floats = 0;
    int most_rows = 0;
    for (Block& block : blocks) {
      const Range pages = pool_pages(block);
      block.splits = std::clamp<int64_t>((pages.to - pages.from) / kMinPagesPerSplit, 1,
                                         ceil_div(kTasksPerThread * threads, blocks.size()));
      block.partials = partial_floats;
      if (block.splits > 1) partial_floats += block.splits * block.rows * partial_size();
      most_rows = std::max(most_rows, block.rows);
      for (int split = 0; split < block.splits; ++split)
        tasks.push_back({&block - blocks.data(), split});
    }

    QueryRow* all_rows = scratch<QueryRow>(threads * most_rows);
    float* shared = scratch<float>(partial_floats + threads * most_rows * partial_size());
    const int64_t page_room = (layer_.is_latent + 2 * store_.is_tree()) * largest_page();
    uint8_t* spare_pages = scratch<uint8_t>(threads * page_room);
    const int64_t steps = store_.drift_steps();
    DriftLogit* drift_logits = scratch<DriftLogit>(threads * most_rows * steps);
    const auto finished = std::make_unique<std::atomic<int>[]>(blocks.size());
    for_each_task(tasks.size(), threads, [&](int64_t index, int thread) {
      const Task task = tasks[index];
      const Block& block = blocks[task.block];
      QueryRow* rows = all_rows + thread * most_rows;
      float* partials =
          shared + (block.splits > 1 ? block.partials
                                     : partial_floats + thread * most_rows * partial_size());
      start_rows(block, rows);
      for (int r = 0; steps && r < block.rows; ++r)
        rows[r].drift_logits = &drift_logits[(thread * most_rows + r) * steps].value;
      uint8_t* spare = spare_pages + thread * page_room;
      if (layer_.residual_pages && task.split == 0) read_residual(block, rows, spare);
      read_pool(block, task.split, rows, spare);
      leave_partials(block, rows, partials + task.split * block.rows * partial_size());
      if (++finished[task.block] == block.splits) merge(block, rows, partials);
    });
  }

 private:
  // A split writes each row's peak, its mass and its weighted sum of values.
  int64_t partial_size() const { return 2 + value_dim_; }

  int64_t largest_page() const { return 4 * kPageTokens * std::max(key_dim_, value_dim_); }

  int stored(int64_t sequence, int64_t head) const {
    return store_.length(sequence, head) + (written_ ? store_.new_tokens(sequence) : 0);
  }

  int64_t flat_row(const Block& block, int row) const {
    const int64_t index = block.first_row + row;
    const int64_t token = store_.first_token(block.sequence) + index / group_;
    return (token * layer_.heads + block.head) * group_ + index % group_;
  }

  // Which of its sequence's new tokens a row belongs to.
  int token_of(const Block& block, int row) const { return (block.first_row + row) / group_; }

  Range visible(const Block& block, int row, Tier tier) const {
    return visible_at(block, store_.depth(block.sequence, token_of(block, row)), tier);
  }

  // The positions that a new token reads from a tier. Both ends rise with its depth.
  Range visible_at(const Block& block, int depth, Tier tier) const {
    const int position = store_.length(block.sequence, block.head) + depth;
    const int from = !layer_.window      ? 0
                     : layer_.is_chunked ? position - position % layer_.window
                                         : std::max<int>(0, position + 1 - layer_.window);
    const int to = std::min(position + 1, stored(block.sequence, block.head));
    const int sinks = layer_.sinks;
    const int recent = std::max<int>(position + 1 - layer_.recent,
                                     store_.residual_start(block.sequence, block.head));
    if (tier == kSinks) return {from, std::min(to, sinks)};
    if (tier == kRecent) return {std::max({from, sinks, recent}), to};
    return {std::max(from, sinks), std::min(to, recent)};
  }

  Range visible_to_any(const Block& block, Tier tier) const {
    int low = token_of(block, 0), high = token_of(block, block.rows - 1);
    if (store_.is_tree()) {
      const Range tokens{low, high + 1};
      high = 0;
      for (int token = tokens.from; token < tokens.to; ++token) {
        const int depth = store_.depth(block.sequence, token);
        low = std::min(low, depth), high = std::max(high, depth);
      }
    }
    return {visible_at(block, low, tier).from, visible_at(block, high, tier).to};
  }

  Range pool_pages(const Block& block) const {
    const Range range = visible_to_any(block, kPool);
    if (range.from >= range.to) return {0, 0};
    return {range.from / kPageTokens, static_cast<int>(ceil_div(range.to, kPageTokens))};
  }

  std::vector<Block> checked_blocks() const {
    std::vector<Block> blocks;
    for (int64_t sequence = 0; sequence < store_.batch.sequences; ++sequence) {
      const int rows = store_.new_tokens(sequence) * group_;
      for (int64_t head = 0; rows && head < layer_.heads; ++head) {
        const Block whole{sequence, head, 0, rows, 1, 0};
        const Range pool = visible_to_any(whole, kPool), recent = visible_to_any(whole, kRecent);
        store_.check_pages(sequence, head, pool.from, pool.to);
        const int end = stored(sequence, head);
        if (store_.is_tree())
          store_.check_pages(sequence, head, store_.length(sequence, head), end);
        require(!layer_.recent || end - recent.from <= store_.residual_capacity(),
                "the block of new tokens is longer than the residual window's slack");
        // Later rows see more tokens, so they go first and the threads end together.
        for (int first = (rows - 1) / kRowsPerBlock * kRowsPerBlock; first >= 0;
             first -= kRowsPerBlock) {
          blocks.push_back({sequence, head, first, std::min(kRowsPerBlock, rows - first), 1, 0});
        }
      }
    }
    return blocks;
  }

  void start_rows(const Block& block, QueryRow* rows) const {
    const HeadBasis basis = store_.basis(layer_.keys, block.head);
    const bool needs_centre = basis.mean && (log_sums_ || layer_.softcap);
    for (int r = 0; r < block.rows; ++r) {
      QueryRow& row = rows[r];
      const float* query = queries_ + flat_row(block, r) * key_dim_;
      row.centre_logit = 0;
      for (int c = 0; needs_centre && c < key_dim_; ++c)
        row.centre_logit += query[c] * basis.mean[c];
      row.centre_logit *= scale_ * kLog2E;
      if (basis.decode) {
        kernels_.times(query, basis.decode, key_dim_, row.query);
        query = row.query;
      }
      for (int c = 0; c < key_dim_; ++c) row.query[c] = query[c] * (scale_ * kLog2E);
      kernels_.round_query(row, key_dim_);
      std::fill_n(row.sum, value_dim_ + kMaxLanes, 0.f);
      std::fill_n(row.mass, kMaxLanes, 0.f);
      row.shift = 0;
      row.peak = -kInfinity;
    }
  }

  // One pass over the steps that these tokens need costs less than a product in each page.
  void prepare_drift(const Block& block, QueryRow* rows, Range tokens) const {
    if (!store_.drift_steps() || tokens.from >= tokens.to) return;
    const int first = store_.drift(block.sequence, tokens.from).steps[0];
    const int count = store_.drift(block.sequence, tokens.to - 1).steps[2] + 1 - first;
    for (int r = 0; r < block.rows; ++r) {
      kernels_.dots(rows[r].query, store_.drift_row(block.head, first), count,
                    layer_.heads * key_dim_, key_dim_, rows[r].drift_logits + first);
    }
  }

  Tile empty_tile(Pages Storage::* tier) const {
    Tile tile{};
    tile.key_codec = (layer_.keys.*tier).codec;
    tile.value_codec = (layer_.values.*tier).codec;
    tile.key_dim = key_dim_;
    tile.value_dim = value_dim_;
    tile.softcap = layer_.softcap * kLog2E;
    return tile;
  }

  // A latent's page is laid out as keys. It is copied to `spare` as values, once for all rows.
  void read_page(QueryRow* rows, int count, Tile tile, uint8_t* spare) const {
    if (layer_.is_latent) {
      kernels_.keys_as_values(tile.keys, tile.key_codec, key_dim_, spare);
      tile.values = spare;
      tile.values_ahead = 0;
    }
    kernels_.attend_tile(rows, count, tile);
  }

  // The tile holds the positions `held`. Where a tree's tokens are among them, each branch reads a
  // copy of the page with its own ancestors in their positions. A mask would do, but would add in
  // another order than single steps, and quantization in later layers magnifies a last bit.
  void read_tile(const Block& block, QueryRow* rows, Tile tile, Tier tier, Range held,
                 uint8_t* spare) const {
    const int length = store_.length(block.sequence, block.head);
    if (!store_.is_tree() || !written_ || held.to <= length)
      return read_page(rows, block.rows, tile, spare);
    uint8_t* copies = spare + layer_.is_latent * largest_page();
    int placed[kMaxTreeTokens];
    std::iota(placed, placed + kMaxTreeTokens, 0);
    for (int first = 0, end; first < block.rows; first = end) {
      end = end_of_branch(block, first);
      const int leaf = token_of(block, end - 1);
      uint32_t path = store_.ancestors(block.sequence, leaf) | 1u << leaf;
      for (int depth = 0; path; ++depth, path &= path - 1) {
        const int token = __builtin_ctz(path), position = length + depth;
        if (placed[depth] == token || position < held.from || position >= held.to) continue;
        if (tile.keys != copies) copy_pages(tile, copies);
        copy_row(block, tier, length + token, copies, position - tile.origin);
        placed[depth] = token;
      }
      read_page(rows + first, end - first, tile, spare);
      tile.keys_ahead = tile.values_ahead = 0;
    }
  }

  // The row after the run of tokens, each the child of the last, that begins at this row.
  int end_of_branch(const Block& block, int row) const {
    int token = token_of(block, row);
    const int last = token_of(block, block.rows - 1);
    while (token < last && store_.ancestors(block.sequence, token + 1) >> token & 1) ++token;
    return std::min(block.rows, (token + 1) * group_ - block.first_row);
  }

  void copy_pages(Tile& tile, uint8_t* copies) const {
    std::memcpy(copies, tile.keys, page_bytes(tile.key_codec, key_dim_));
    if (!layer_.is_latent)
      std::memcpy(copies + largest_page(), tile.values, page_bytes(tile.value_codec, value_dim_));
    tile.keys = copies, tile.values = copies + largest_page();
    tile.keys_ahead = tile.values_ahead = 0;
  }

  void copy_row(const Block& block, Tier tier, int position, uint8_t* copies, int slot) const {
    const bool is_pooled = tier == kPool;
    const int from = is_pooled ? position : store_.residual_slot(position);
    for (int part = 0; part < store_.storages(); ++part) {
      const Storage& storage = part ? layer_.values : layer_.keys;
      const uint8_t* page = is_pooled
                                ? store_.pool_page(storage, block.sequence, block.head, from)
                                : store_.residual_page(storage, block.sequence, block.head, from);
      const RowMover move((is_pooled ? storage.pool : storage.residual).codec, storage.dim, !part);
      move(page, from % kPageTokens, copies + part * largest_page(), slot);
    }
  }

  // `keys_as_values` moves whole bytes, so the channels of narrow codes change places.
  void reorder_sums(const Block& block, QueryRow* rows, const Codec& codec, bool undoes) const {
    if (!layer_.is_latent || codec.bits >= 8) return;
    const int fields = 8 / codec.bits, columns = key_dim_ / fields;
    for (int r = 0; r < block.rows; ++r) {
      float before[kMaxHeadDim];
      std::copy_n(rows[r].sum, key_dim_, before);
      for (int field = 0; field < fields; ++field) {
        for (int column = 0; column < columns; ++column) {
          const int channel = (column / 4 * fields + field) * 4 + column % 4;
          const int place = field * columns + column;
          rows[r].sum[undoes ? channel : place] = before[undoes ? place : channel];
        }
      }
    }
  }

  void read_residual(const Block& block, QueryRow* rows, uint8_t* spare) const {
    const int slots = layer_.residual_pages * kPageTokens;
    auto address = [&](const Storage& storage, int slot) {
      return store_.residual_page(storage, block.sequence, block.head, slot);
    };
    Tile tile = empty_tile(&Storage::residual);
    for (const Tier tier : {kSinks, kRecent}) {
      const Range range = visible_to_any(block, tier);
      prepare_drift(block, rows, range);
      for (int position = range.from; position < range.to;) {
        const int slot = store_.residual_slot(position), within = slot % kPageTokens;
        const int end = std::min(range.to, position + kPageTokens - within);
        tile.drift = store_.drift(block.sequence, position);
        tile.drift.share -= within * tile.drift.slope;
        for (int r = 0; r < block.rows; ++r) {
          const Range own = visible(block, r, tier);
          rows[r].from = std::max(own.from, position);
          rows[r].to = std::min(own.to, end);
        }
        const int next = (slot + kPageTokens) % slots;
        tile.keys = address(layer_.keys, slot);
        tile.values = address(layer_.values, slot);
        tile.keys_ahead = address(layer_.keys, next) - tile.keys;
        tile.values_ahead = address(layer_.values, next) - tile.values;
        tile.origin = position - within;
        read_tile(block, rows, tile, tier, {position, end}, spare);
        position = end;
      }
    }
    reorder_sums(block, rows, tile.key_codec, true);
  }

  void read_pool(const Block& block, int split, QueryRow* rows, uint8_t* spare) const {
    const Range pages = pool_pages(block);
    const int64_t count = pages.to - pages.from;
    const int first = pages.from + count * split / block.splits;
    const int last = pages.from + count * (split + 1) / block.splits;
    if (first == last) return;
    for (int r = 0; r < block.rows; ++r) {
      const Range own = visible(block, r, kPool);
      rows[r].from = own.from;
      rows[r].to = own.to;
    }
    auto address = [&](const Storage& storage, int page) {
      return store_.pool_page(storage, block.sequence, block.head, page * kPageTokens);
    };
    prepare_drift(block, rows, {first * kPageTokens, last * kPageTokens});
    const int end = visible_to_any(block, kPool).to;
    Tile tile = empty_tile(&Storage::pool);
    tile.keys = address(layer_.keys, first);
    tile.values = address(layer_.values, first);
    reorder_sums(block, rows, tile.key_codec, false);
    for (int page = first; page < last; ++page) {
      const int next = std::min(page + 1, last - 1);
      tile.keys_ahead = address(layer_.keys, next) - tile.keys;
      tile.values_ahead = address(layer_.values, next) - tile.values;
      tile.origin = page * kPageTokens;
      tile.drift = store_.drift(block.sequence, tile.origin);
      const Range held{tile.origin, std::min(tile.origin + kPageTokens, end)};
      read_tile(block, rows, tile, kPool, held, spare);
      tile.keys += tile.keys_ahead;
      tile.values += tile.values_ahead;
    }
    reorder_sums(block, rows, tile.key_codec, true);
  }

  void leave_partials(const Block& block, const QueryRow* rows, float* partials) const {
    for (int r = 0; r < block.rows; ++r, partials += partial_size()) {
      float mass = 0;
      for (const float lane : rows[r].mass) mass += lane;
      partials[0] = rows[r].peak;
      partials[1] = mass;
      for (int c = 0; c < value_dim_; ++c) partials[2 + c] = rows[r].sum[c] + rows[r].shift;
    }
  }

  void merge(const Block& block, const QueryRow* rows, const float* partials) const {
    const HeadBasis basis = store_.basis(layer_.values, block.head);
    for (int r = 0; r < block.rows; ++r) {
      auto of_split = [&](int split) {
        return partials + (split * block.rows + r) * partial_size();
      };
      float peak = -kInfinity, mass = 0, sum[kMaxHeadDim];
      std::fill_n(sum, value_dim_, 0.f);
      for (int split = 0; split < block.splits; ++split) peak = std::max(peak, of_split(split)[0]);
      for (int split = 0; split < block.splits; ++split) {
        const float* partial = of_split(split);
        if (partial[1] == 0) continue;
        const float weight = std::exp2(partial[0] - peak);
        mass += weight * partial[1];
        for (int c = 0; c < value_dim_; ++c) sum[c] += weight * partial[2 + c];
      }

      const int64_t flat = flat_row(block, r);
      float* out = out_ + flat * value_dim_;
      // Capped logits include the keys' mean already.
      const float centre = layer_.softcap ? 0 : rows[r].centre_logit;
      if (log_sums_) log_sums_[flat] = (peak + std::log2(mass) + centre) / kLog2E;
      if (mass == 0) {
        std::fill_n(out, value_dim_, 0.f);
        continue;
      }
      for (int c = 0; c < value_dim_; ++c) sum[c] /= mass;
      if (basis.decode) {
        kernels_.times_transposed(sum, basis.decode, value_dim_, out);
      } else {
        std::copy_n(sum, value_dim_, out);
      }
      for (int c = 0; basis.mean && c < value_dim_; ++c) out[c] += basis.mean[c];
    }
  }

  const Kernels& kernels_;
  const Store& store_;
  const Layer& layer_;
  const int key_dim_, value_dim_, group_;
  const float scale_;
  const bool written_;
  const float* queries_;
  float *out_, *log_sums_;
};

}  // namespace

const char* accel_attend(int64_t backend, const Layer* layer, const Batch* batch, Span queries,
                         int64_t group, float scale, int64_t written, Span out, Span log_sums) {
  return guarded([&] {
    const Store store(*layer, *batch);
    Attention(kernels_of(backend), store, queries, group, scale, written, out, log_sums).run();
  });
}
