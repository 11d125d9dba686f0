// The inner loops that each instruction set compiles for itself, and what they work on.
//
// Checks, allocation and threading stay outside them. A file built with -mavx2 must not emit
// shared library code such as std::vector's, or the linker may hand that copy to every CPU.
#pragma once

#include <cstddef>
#include <utility>

#include "api.h"

constexpr int kTileOutputs = 16;
constexpr int kInputRun = 16;       // inputs are padded to this, and activations interleaved by it
constexpr int kPanelOutputs = 64;   // outputs are padded to this: the unit of a thread's work
constexpr int kBlockRows = 24;      // rows that share one reading of a panel
constexpr int kPackedAhead = 1024;  // bytes that each tile of codes is prefetched
constexpr int kRotationBlock = 32;
constexpr int kMaxLanes = 16;
constexpr int kLargestByte = 127;
constexpr float kLog2E = 1.44269504088896341f;

// A token's drift lies a `share` of the way from the first step to the second, and the next token's
// `slope` further. Past the second it heads for the third. Without a drift the slope is zero.
struct DriftLine {
  int steps[3];
  float share, slope;
};

// A run of tokens that lie in one page.
struct Tile {
  const uint8_t *keys, *values;
  Codec key_codec, value_codec;
  ptrdiff_t keys_ahead, values_ahead;  // from this page to the next one, for prefetching
  int origin;                          // the position that slot 0 would hold
  int key_dim, value_dim;
  float softcap;    // in the logits' units, or zero
  DriftLine drift;  // at slot 0
};

// The running softmax of one query head at one position. Logits are in units of log 2.
struct alignas(64) QueryRow {
  float query[kMaxHeadDim];
  float sum[kMaxHeadDim + kMaxLanes];  // weighted values; vectors may overhang the head size
  float mass[kMaxLanes];               // the softmax denominator, lane by lane
  int8_t codes[kMaxHeadDim];           // the query in 8 bits
  float step, query_total, code_total;
  float peak;
  float shift;          // an offset still to add to every channel of `sum`
  float centre_logit;   // what the keys' mean adds to every logit
  float* drift_logits;  // what each step of their drift adds
  int from, to;         // the positions that this row reads from the current tiles
};

// One panel of a matrix of codes. `unit` multiplies a scale as the kernels read it.
struct Packed {
  const uint8_t *tiles, *scales;
  ptrdiff_t tile_bytes, scale_bytes;  // scale_bytes is per group
  int64_t type, bits;
  int group, activation_bits;
  float unit, centre;
};

// The layout of bit planes is described in kvcache/quantization/planes.py.
constexpr int kPlanes = 4, kSegmentBlocks = 128;
constexpr int kScaleBytes = 2 * kSegmentBlocks, kPlaneBytes = 8 * kSegmentBlocks;
constexpr int kRecordBytes = kScaleBytes + kPlanes * kPlaneBytes;
constexpr int kScanBlocks = kMaxLanes, kScanQueries = 4;
// Scratch size in 64-byte lines: for the fields and scales, and for each query's weights.
constexpr int kScanScratchLines = 5 * kMaxScanDim, kScanLinesPerQuery = kMaxScanDim / 4 + 2;

// Four channels whose codes share a width of 1, 2 or 4 bits. `tops` has their largest codes.
struct ScanGroup {
  int32_t records[4];
  uint8_t depths[4];
  uint32_t tops;
};

// The groups before `wide` have 4 bits, and those before `paired` at least 2.
struct ScanPlan {
  ScanGroup group[kMaxScanDim / 4];
  int groups, wide, paired;
  int queries, first, last;
  const float* weights;  // [queries][kMaxScanDim], in the groups' order
};

// kScanBlocks blocks of a segment that starts at the token `origin`, and some lines of the next.
struct ScanTile {
  const uint8_t *records, *next_records;
  const int32_t* lines;
  int line_count, block, origin;
};

// One query's candidates. There must be spare room for a whole tile plus one.
struct Finds {
  float* scores;
  int32_t* ids;
  int count;
  float threshold;
};

struct Kernels {
  // Copies one row of activations, normalised if asked, into a block of `rows` interleaved rows.
  void (*interleave)(const float* x, int inputs, const Norm* norm, int rows, float* block);
  // out[rows][kPanelOutputs] = block * panel
  void (*multiply)(const float* block, int rows, const void* panel, int padded_inputs, int64_t type,
                   float* out);
  // In place: x = mixed(x * before) * after, as in quant/kernels/rotation.py. Both are optional.
  void (*mix)(float* x, int count, const float* before, const float* after);
  // Rounds `x` into one row of a block, which has 3 bytes for each input.
  void (*round_row)(const float* x, int padded, const Packed& panel, int rows, int row,
                    void* block);
  void (*multiply_packed)(void* block, int rows, const Packed& panel, int groups, float* out);
  void (*read_packed_row)(const Packed& panel, int output, int inputs, float* out);
  void (*apply_gate)(float* gates, const float* ups, int count, int64_t gate);
  // out = x * matrix, and out = x * matrix^T, for a square matrix.
  void (*times)(const float* x, const float* matrix, int dim, float* out);
  void (*times_transposed)(const float* x, const float* matrix, int dim, float* out);
  void (*round_query)(QueryRow& row, int dim);
  void (*attend_tile)(QueryRow* rows, int count, const Tile& tile);
  void (*keys_as_values)(const uint8_t* page, const Codec& codec, int dim, uint8_t* out);
  void (*read_row)(const uint8_t* panel, int output, int inputs, int64_t type, float* out);
  void (*dots)(const float* query, const float* rows, int count, ptrdiff_t stride, int dim,
               float* out);
  // x = 2^((x - peak) * scale), and its sum. Like `weights` below, x has room for whole vectors.
  float (*exponentiate)(float* x, int count, float peak, float scale);
  void (*attend_rows)(const float* query, const float* keys, const float* values, int count,
                      ptrdiff_t stride, int dim, float* weights, float* out);
  uint32_t (*find_cut)(const uint32_t* keys, int padded, int count);
  void (*scan_tile)(const ScanPlan& plan, const ScanTile& tile, Finds* finds, void* scratch);
  void (*attend_chosen)(const float* query, const float* rows, ptrdiff_t stride, const int32_t* ids,
                        int count, int dim, float scale, float* weights, float* out);
  uint32_t (*checksum)(const uint8_t* data, int64_t bytes);
};

extern const Kernels kPortableKernels, kAvx2Kernels, kAvx512Kernels;
