// The C interface of the native library. The Python packages mirror it in ctypes.
//
// Every buffer comes with its size, and every call checks sizes and indices before it touches
// memory. A call returns null, or a message that stays valid until the thread's next call.
#pragma once

#include <cstdint>

#define ACCEL_API extern "C" __attribute__((visibility("default")))

// Raise this with any change below, and in quant/native.py, so that a stale build is refused.
constexpr int64_t kAbiVersion = 15;
constexpr int kPageTokens = 64, kMaxTreeTokens = 32;
constexpr int kMaxHeadDim = 576, kMaxScanDim = 256;

enum Backend : int64_t { kPortable, kAvx2, kAvx512 };
enum WeightType : int64_t {
  kBFloat16,
  kFloat16,
  kFloat32,
  kCellCodes,
  kScaledCodes,
  kSignedCodes,
  kFloat4Codes
};
enum Gate : int64_t { kNoGate, kSilu, kGeluTanh };

// An optional buffer is absent when it has no bytes.
struct Span {
  void* data;
  int64_t bytes;
};

// y = x / rms(x) * (offset + weight)
struct Norm {
  Span weight;
  float eps, offset;
};

// The tile layout is described in quant/weights.py.
struct Matrix {
  Span tiles, bias;
  int64_t outputs, inputs, type;
  // For quantized weights: see quant/grids.py and quant/packed.py.
  Span scales;
  int64_t bits, group;
  float unit, centre;
  // Optional, for an output head: see quant/head.py.
  const Matrix *left, *exact;
  Span right;
  int64_t shortlist;
  // See PackedWeight in quant/packed.py. `rotation` is optional, and equal ones have equal digests.
  Span rotation;
  int64_t rotation_digest, activation_bits;
  // Optional: the matrix is `second` times `first`, and has only its shape. See quant/factored.py.
  const Matrix *first, *second;
  // Optional: `up` times `down` is added to the matrix. See quant/adapted.py.
  const Matrix *down, *up;
};

struct Projection {
  const Matrix* matrix;
  Span out;
};

// 32 bits is float32 and 16 is bfloat16; 8, 4 and 2 are codes. See kvcache/quantization/codecs.py.
struct Codec {
  int64_t bits, affine;
  double clip;
};

// The page layout is described in kvcache/quantization/layout.py.
struct Pages {
  Span data;
  Codec codec;
};

// A row x is stored as (x - mean) * encode, and a stored row y means y * decode^T + mean.
struct Basis {
  Span mean, encode, decode;
};

struct Storage {
  Pages pool, residual;
  Basis basis;
  int64_t dim;
};

// See LayerSpec in kvcache/layer.py. A latent's `values` are its `keys`. `drift` is optional, and
// is [steps, heads, dim] with a step at every `drift_pages` pages.
struct Layer {
  Storage keys, values;
  int64_t heads, sinks, recent, residual_pages, window, is_chunked, is_latent;
  double softcap;
  Span drift;
  int64_t drift_pages;
};

// All int32: table [sequences, heads, columns], lengths before the new tokens and residual_starts
// [sequences, heads], offsets [sequences + 1] into the new tokens, and residual windows
// and optional origins [sequences]. A tree's optional ancestors are a bit mask for each new token.
struct Batch {
  Span table, lengths, offsets, residual_starts, residuals, origins, ancestors;
  int64_t sequences, columns;
};

// A layer as in Llama and Qwen. The norms of the query and key heads are optional.
struct Decoder {
  Norm attention_norm, query_norm, key_norm, mlp_norm;
  const Matrix *query, *key, *value, *output, *gate, *up, *down;
  int64_t activation;
  float scale;
};

struct DraftLayer {
  const Decoder* weights;
  Norm context_norm;
  int64_t dim, block, window, is_causal;
};

// Both are [tokens, kv_heads, dim], and end with room for the fresh tokens and one block.
struct DraftRow {
  Span keys, values;
  int64_t fresh;
};

// `ids` are the int64 tokens of the head's first rows, and `scale` is the embedding's.
struct MarkovHead {
  Norm norm;
  const Matrix *gate, *up, *down, *embedding, *head;
  Span ids;
  float scale;
};

// The entries' layout is described in drafters/ngram/entries.py. `own` and the optional `shared`
// are hash tables, and the optional `table` is sorted. `patterns` is int32 [n], and `weights` is
// [4, n]: for the text, the own rows, the shared rows and the table.
struct Ngrams {
  Span own, shared, table, patterns, weights;
};

using RangeFunction = void (*)(int64_t begin, int64_t end, void* context);
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, RangeFunction, void*);
using ThreadCount = int32_t (*)(uint32_t* count);

ACCEL_API int64_t accel_abi_version();
ACCEL_API int64_t accel_supports(int64_t backend);
// Lends torch's thread pool to the kernels. Without it they run on the calling thread.
ACCEL_API void accel_use_threads(ParallelFor parallel_for, ThreadCount thread_count);

// One to three projections of the same rows. With a gate, the first two give one output.
ACCEL_API const char* accel_linear(int64_t backend, Span x, const Norm* norm,
                                   const Projection* projections, int64_t count, int64_t gate,
                                   Span residual);
// One projection and nothing else. Its spans come in halves, which ctypes passes much faster.
ACCEL_API const char* accel_product(int64_t backend, const Matrix* matrix, void* x, int64_t x_bytes,
                                    void* out, int64_t out_bytes);
ACCEL_API const char* accel_rows(int64_t backend, const Matrix* matrix, Span ids, Span out);
ACCEL_API const char* accel_norm(Span x, const Norm* norm, Span out);
ACCEL_API const char* accel_rope(Span x, int64_t dim, const Norm* norm, Span cos, Span sin);
ACCEL_API const char* accel_write(int64_t backend, const Layer* layer, const Batch* batch,
                                  Span keys, Span values);
ACCEL_API const char* accel_attend(int64_t backend, const Layer* layer, const Batch* batch,
                                   Span queries, int64_t group, float scale, int64_t written,
                                   Span out, Span log_sums);
ACCEL_API const char* accel_decode_layer(int64_t backend, const Decoder* decoder,
                                         const Layer* layer, const Batch* batch, Span x, Span cos,
                                         Span sin, Span out, Span inputs);
ACCEL_API const char* accel_select(int64_t backend, Span priorities, int64_t count, float threshold,
                                   Span order, Span kept);
ACCEL_API const char* accel_compact(const Layer* layer, const Batch* batch, Span order, Span kept,
                                    int64_t tail, int64_t moves_tail);
// `paths` is int32 [sequences, kMaxTreeTokens].
ACCEL_API const char* accel_keep_paths(const Layer* const* layers, const Batch* const* batches,
                                       int64_t count, Span paths);
ACCEL_API const char* accel_read(const Layer* layer, const Batch* batch, Span positions,
                                 int64_t fresh, Span out);
ACCEL_API const char* accel_scan(int64_t backend, Span planes, int64_t heads, Span queries,
                                 Span depths, int64_t first, int64_t last, Span chosen);
ACCEL_API const char* accel_attend_chosen(int64_t backend, Span rows, int64_t heads, int64_t dim,
                                          Span queries, Span chosen, float scale, Span out);
ACCEL_API const char* accel_draft_layer(int64_t backend, const DraftLayer* layer,
                                        const DraftRow* rows, int64_t count, Span context, Span x,
                                        Span cos, Span sin, Span out);
// Tokens are int64. Those that are not found have no chance. `draws` is optional, by token.
ACCEL_API const char* accel_markov_children(int64_t backend, const MarkovHead* markov, Span states,
                                            Span extra_ids, Span extra_rows, int64_t slot,
                                            int64_t parent, Span draws, float temperature,
                                            Span tokens, Span chances);
ACCEL_API const char* accel_ngram_digest(Span logits, float temperature, Span cells);
// Contexts are int32 [n, 6], and their cells int32 [n, 6].
ACCEL_API const char* accel_ngram_add(const Ngrams* ngrams, int64_t kind, Span contexts,
                                      Span cells);
ACCEL_API const char* accel_ngram_predict(const Ngrams* ngrams, Span context, Span tokens,
                                          Span chances);
// Reads a buffer once at the speed of memory: the ceiling that benchmarks compare with.
ACCEL_API const char* accel_checksum(int64_t backend, Span data, uint32_t* sum);
