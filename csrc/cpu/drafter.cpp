// A block drafter's layer in one call. The contract is in drafters/kernels/block_layer.py.
#include "layers.h"

namespace {

// A distinct type with separate scratch memory, like `Activation`.
struct Score {
  float value;
};

Span rows_of(Span whole, int64_t width, int64_t first, int64_t count) {
  return {static_cast<float*>(whole.data) + first * width, 4 * count * width};
}

void copy(Span from, Span to) {
  std::copy_n(static_cast<const char*>(from.data), from.bytes, static_cast<char*>(to.data));
}

void attend(const Kernels& kernels, const DraftLayer& layer, const DraftRow* rows, int64_t count,
            Span queries, Span out) {
  const int64_t dim = layer.dim, block = layer.block, stride = layer.weights->key->outputs;
  const int64_t heads = layer.weights->query->outputs / dim, group = heads * dim / stride;
  const int threads = thread_count();
  const int64_t most = round_up(layer.window + block, kMaxLanes);
  float* scores = &scratch<Score>(threads * most)->value;
  for_each_task(count * heads, threads, [&](int64_t task, int thread) {
    const int64_t row = task / heads, head = task % heads;
    const int64_t total = rows[row].keys.bytes / (4 * stride);
    for (int64_t slot = 0; slot < block; ++slot) {
      const int64_t own = total - block + slot, from = std::max<int64_t>(0, own + 1 - layer.window);
      const int64_t to = layer.is_causal ? own + 1 : std::min(total, own + layer.window);
      const int64_t at = ((row * block + slot) * heads + head) * dim;
      const int64_t first = from * stride + head / group * dim;
      kernels.attend_rows(static_cast<const float*>(queries.data) + at,
                          static_cast<const float*>(rows[row].keys.data) + first,
                          static_cast<const float*>(rows[row].values.data) + first, to - from,
                          stride, dim, scores + thread * most, static_cast<float*>(out.data) + at);
    }
  });
}

}  // namespace

const char* accel_draft_layer(int64_t backend, const DraftLayer* layer, const DraftRow* rows,
                              int64_t count, Span context, Span x, Span cos, Span sin, Span out) {
  return guarded([&] {
    const Decoder& d = *layer->weights;
    const int64_t dim = layer->dim, block = layer->block, kv_width = d.key->outputs;
    for (const int64_t size : {dim, block, kv_width, count, layer->window, d.query->outputs,
                               d.output->outputs, d.gate->outputs}) {
      require(size > 0 && size < (1 << 20), "a size is out of range");
    }
    require(dim % kMaxLanes == 0, "the head size must be a multiple of 16");
    require(kv_width % dim == 0 && d.query->outputs % kv_width == 0, "the heads do not divide");
    int64_t fresh = 0;
    for (const DraftRow* row = rows; row < rows + count; fresh += row++->fresh) {
      const int64_t total = row->keys.bytes / (4 * kv_width);
      elements<float>(row->keys, total * kv_width, "the keys");
      elements<float>(row->values, total * kv_width, "the values");
      require(row->fresh >= 0 && row->fresh <= total - block, "a row has no room for its tokens");
    }
    const int64_t slots = count * block, tokens = fresh + slots;
    elements<float>(cos, tokens * dim, "cos");
    elements<float>(sin, tokens * dim, "sin");

    const auto [queries, keys, values, attended, hidden, inner] =
        activations({slots * d.query->outputs, tokens * kv_width, tokens * kv_width,
                     slots * d.query->outputs, slots * d.output->outputs, slots * d.gate->outputs});
    const Projection of_context[] = {{d.key, rows_of(keys, kv_width, 0, fresh)},
                                     {d.value, rows_of(values, kv_width, 0, fresh)}};
    const Projection of_blocks[] = {{d.query, queries},
                                    {d.key, rows_of(keys, kv_width, fresh, slots)},
                                    {d.value, rows_of(values, kv_width, fresh, slots)}};
    pass_on(accel_linear(backend, context, &layer->context_norm, of_context, 2, kNoGate, {}));
    pass_on(accel_linear(backend, x, &d.attention_norm, of_blocks, 3, kNoGate, {}));
    pass_on(accel_rope(queries, dim, if_present(d.query_norm), rows_of(cos, dim, fresh, slots),
                       rows_of(sin, dim, fresh, slots)));
    pass_on(accel_rope(keys, dim, if_present(d.key_norm), cos, sin));
    for (int64_t row = 0, first = 0; row < count; first += rows[row++].fresh) {
      const int64_t own = rows[row].fresh, end = rows[row].keys.bytes / (4 * kv_width) - block;
      for (const auto& [from, to] : {std::pair{keys, rows[row].keys}, {values, rows[row].values}}) {
        copy(rows_of(from, kv_width, first, own), rows_of(to, kv_width, end - own, own));
        copy(rows_of(from, kv_width, fresh + row * block, block),
             rows_of(to, kv_width, end, block));
      }
    }
    attend(kernels_of(backend), *layer, rows, count, queries, attended);
    finish_layer(backend, d, x, attended, hidden, inner, out);
  });
}
