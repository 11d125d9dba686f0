// The key scan. No score is written out: each query keeps those above its running threshold, and
// raises that whenever it has twice as many as it needs.
#include <cmath>

#include "runtime.h"

namespace {

constexpr int kTileTokens = kScanBlocks * kPageTokens, kSegmentTiles = kSegmentBlocks / kScanBlocks;
constexpr int kMinTilesPerSplit = 16, kMaxGroup = 256;

// One head's channels, deepest first, and the cache lines of a segment that they take.
struct Head {
  ScanPlan plan{};
  std::vector<float> weights;
  std::vector<int32_t> lines;

  Head(const uint8_t* depths, const float* queries, int group, int dim)
      : weights(group * kMaxScanDim) {
    int count = 0, width = 0;
    for (int depth = kPlanes; depth > 0; --depth) {
      for (int c = 0; c < dim; ++c) {
        if (depths[c] != depth) continue;
        ScanGroup& own = plan.group[count / 4];
        if (count % 4 == 0) {
          width = depth == 3 ? 4 : depth;
          plan.wide += width == 4;
          plan.paired += width >= 2;
          // A group's unused slots have zero weight, but must point at a record that is read.
          std::fill_n(own.records, 4, c * kRecordBytes);
        }
        own.records[count % 4] = c * kRecordBytes;
        own.depths[count % 4] = depth;
        own.tops |= ((1 << width) - (1 << (width - depth))) << 8 * (count % 4);
        for (int q = 0; q < group; ++q)
          weights[q * kMaxScanDim + count] = std::ldexp(queries[q * dim + c], 1 - width);
        ++count;
      }
    }
    for (int c = 0; c < dim; ++c) {
      require(depths[c] <= kPlanes, "a depth is out of range");
      for (int at = 0; depths[c] && at < kScaleBytes + depths[c] * kPlaneBytes; at += 64)
        lines.push_back(c * kRecordBytes + at);
    }
    require(count > 0, "a head reads no plane");
    plan.groups = ceil_div(count, 4);
    plan.queries = group;
    plan.weights = weights.data();
  }
};

// Keeps the `count` highest-scoring candidates.
void prune(const Kernels& kernels, Finds& finds, int count) {
  if (finds.count <= count) return;
  const int padded = round_up(finds.count, kMaxLanes);
  uint32_t* keys = scratch<uint32_t>(padded);
  std::transform(finds.scores, finds.scores + finds.count, keys, rank_of);
  std::fill(keys + finds.count, keys + padded, 0);
  const uint32_t cut = kernels.find_cut(keys, padded, count);
  int ties = count - std::count_if(keys, keys + padded, [&](uint32_t key) { return key > cut; });
  int kept = 0;
  for (int i = 0; i < finds.count; ++i) {
    if (keys[i] == cut) finds.threshold = finds.scores[i];
    finds.scores[kept] = finds.scores[i];
    finds.ids[kept] = finds.ids[i];
    kept += (keys[i] > cut) | (keys[i] == cut && ties-- > 0);
  }
  finds.count = kept;
}

struct alignas(64) Line {
  char bytes[64];
};

}  // namespace

const char* accel_scan(int64_t backend, Span planes, int64_t heads, Span queries, Span depths,
                       int64_t first, int64_t last, Span chosen) {
  return guarded([&] {
    require(heads > 0 && heads <= 4096, "the number of heads is out of range");
    const int64_t dim = depths.bytes / heads;
    require(dim > 0 && dim <= kMaxScanDim, "the head size is out of range");
    const int64_t group = queries.bytes / (4 * heads * dim), stride = heads * dim * kRecordBytes;
    require(group > 0 && group <= kMaxGroup, "the number of query heads is out of range");
    const int64_t count = chosen.bytes / (4 * heads * group), segments = planes.bytes / stride;
    require(first >= 0 && last < (1 << 29) && last <= segments * kSegmentBlocks * kPageTokens,
            "the tokens are not in the store");
    require(count > 0 && count <= last - first, "the count is out of range");
    const uint8_t* store = elements<uint8_t>(planes, segments * stride, "the planes");
    const uint8_t* all_depths = elements<uint8_t>(depths, heads * dim, "depths");
    const float* all_queries = elements<float>(queries, heads * group * dim, "queries");
    int32_t* out = elements<int32_t>(chosen, heads * group * count, "the output");
    const Kernels& kernels = kernels_of(backend);

    std::vector<Head> plans;
    plans.reserve(heads);
    for (int head = 0; head < heads; ++head) {
      plans.emplace_back(all_depths + head * dim, all_queries + head * group * dim, group, dim);
      plans.back().plan.first = first;
      plans.back().plan.last = last;
    }
    const int threads = thread_count(), tiles = ceil_div(last, kTileTokens);
    // Each split finds its own threshold, so use just enough splits to keep the threads busy.
    const int splits = std::clamp<int>(tiles / kMinTilesPerSplit, 1, ceil_div(2 * threads, heads));
    const int64_t room = 2 * count + kTileTokens + 1, lists = heads * group * splits;
    float* scores = scratch<float>(lists * room);
    int32_t* ids = scratch<int32_t>(lists * room);
    std::vector<Finds> finds(lists);
    const int64_t work_lines =
        kScanScratchLines + kScanLinesPerQuery * round_up(group, kScanQueries);
    Line* work = scratch<Line>(threads * work_lines);

    for_each_task(heads * splits, threads, [&](int64_t task, int thread) {
      const int head = task / splits, split = task % splits;
      const Head& own = plans[head];
      Finds* found = &finds[task * group];
      for (int q = 0; q < group; ++q) {
        const int64_t at = ((head * group + q) * splits + split) * room;
        found[q] = {scores + at, ids + at, 0, -INFINITY};
      }
      const int end = int64_t{tiles} * (split + 1) / splits, lines = own.lines.size();
      for (int index = int64_t{tiles} * split / splits; index < end; ++index) {
        const int segment = index / kSegmentTiles, within = index % kSegmentTiles;
        const int from = lines * within / kSegmentTiles, to = lines * (within + 1) / kSegmentTiles;
        const uint8_t* records = store + segment * stride + head * dim * kRecordBytes;
        const bool has_next = (segment + 1) * kSegmentTiles < end;
        const ScanTile tile{records,
                            records + has_next * stride,
                            own.lines.data() + from,
                            has_next ? to - from : 0,
                            within * kScanBlocks,
                            segment * kSegmentBlocks * kPageTokens};
        kernels.scan_tile(own.plan, tile, found, work + thread * work_lines);
        for (int q = 0; q < group; ++q)
          if (found[q].count >= 2 * count || index + 1 == end) prune(kernels, found[q], count);
      }
    });

    for (int64_t row = 0; row < heads * group; ++row, out += count) {
      Finds& all = finds[row / group * splits * group + row % group];
      for (int split = 1; split < splits; ++split) {
        const Finds& more = (&all)[split * group];
        std::copy_n(more.scores, more.count, all.scores + all.count);
        std::copy_n(more.ids, more.count, all.ids + all.count);
        all.count += more.count;
      }
      prune(kernels, all, count);
      // NaN scores never become candidates.
      std::fill(std::copy_n(all.ids, all.count, out), out + count, first);
    }
  });
}

const char* accel_attend_chosen(int64_t backend, Span rows, int64_t heads, int64_t dim,
                                Span queries, Span chosen, float scale, Span out) {
  return guarded([&] {
    require(dim > 0 && dim <= kMaxScanDim && dim % 16 == 0, "the head size is out of range");
    require(heads > 0 && heads <= 4096, "the number of heads is out of range");
    const int64_t group = queries.bytes / (4 * heads * dim), stride = heads * 2 * dim;
    require(group > 0, "there are no queries");
    const int64_t count = chosen.bytes / (4 * heads * group), tokens = rows.bytes / (4 * stride);
    require(count > 0 && count < (1 << 29), "the count is out of range");
    const float* all_rows = elements<float>(rows, tokens * stride, "the rows");
    const float* all_queries = elements<float>(queries, heads * group * dim, "queries");
    const int32_t* ids = elements<int32_t>(chosen, heads * group * count, "the chosen rows");
    float* outs = elements<float>(out, heads * group * dim, "the output");
    const auto [least, most] = std::minmax_element(ids, ids + heads * group * count);
    require(*least >= 0 && *most < tokens, "a chosen row is not in the store");
    const Kernels& kernels = kernels_of(backend);
    const int64_t threads = thread_count(), padded = round_up(count, kMaxLanes);
    float* weights = scratch<float>(threads * padded);
    for_each_task(heads * group, threads, [&](int64_t row, int thread) {
      kernels.attend_chosen(all_queries + row * dim, all_rows + row / group * 2 * dim, stride,
                            ids + row * count, count, dim, scale, weights + thread * padded,
                            outs + row * dim);
    });
  });
}
