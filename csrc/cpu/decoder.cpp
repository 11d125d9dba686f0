// A whole decoder layer in one call. It only joins the other operators, which check their inputs.
#include <cmath>

#include "layers.h"

namespace {

// Each token's normalised input, queries, keys and values, in one row.
void copy_inputs(const Decoder& d, int64_t rows, Span x, Span queries, Span keys, Span values,
                 Span inputs) {
  const int64_t hidden = d.query->inputs, width = d.key->outputs, query_width = d.query->outputs;
  require(d.value->outputs == width, "keys and values differ in size");
  float* out = elements<float>(inputs, rows * (hidden + query_width + 2 * width), "inputs");
  const Norm& norm = d.attention_norm;
  const float* weight = elements<float>(norm.weight, hidden, "the norm's weight");
  for (int64_t row = 0; row < rows; ++row) {
    const float* in = static_cast<const float*>(x.data) + row * hidden;
    float squares = 0;
    for (int64_t c = 0; c < hidden; ++c) squares += in[c] * in[c];
    const float inverse = 1 / std::sqrt(squares / hidden + norm.eps);
    for (int64_t c = 0; c < hidden; ++c) *out++ = in[c] * inverse * (norm.offset + weight[c]);
    out =
        std::copy_n(static_cast<const float*>(queries.data) + row * query_width, query_width, out);
    for (const Span part : {keys, values})
      out = std::copy_n(static_cast<const float*>(part.data) + row * width, width, out);
  }
}

}  // namespace

const char* accel_decode_layer(int64_t backend, const Decoder* decoder, const Layer* layer,
                               const Batch* batch, Span x, Span cos, Span sin, Span out,
                               Span inputs) {
  return guarded([&] {
    const Decoder& d = *decoder;
    require(d.query->inputs > 0 && d.key->outputs > 0, "a projection is empty");
    const int64_t rows = x.bytes / (4 * d.query->inputs);
    for (const Matrix* matrix : {d.query, d.key, d.value, d.output, d.gate}) {
      require(matrix->outputs > 0 && matrix->outputs < (1 << 24),
              "the number of outputs is out of range");
    }
    const auto [queries, keys, values, attended, hidden, inner] =
        activations({rows * d.query->outputs, rows * d.key->outputs, rows * d.value->outputs,
                     rows * d.query->outputs, rows * d.output->outputs, rows * d.gate->outputs});

    const Projection joined[] = {{d.query, queries}, {d.key, keys}, {d.value, values}};
    pass_on(accel_linear(backend, x, &d.attention_norm, joined, 3, kNoGate, {}));
    pass_on(accel_rope(queries, layer->keys.dim, if_present(d.query_norm), cos, sin));
    pass_on(accel_rope(keys, layer->keys.dim, if_present(d.key_norm), cos, sin));
    if (inputs.bytes) copy_inputs(d, rows, x, queries, keys, values, inputs);
    pass_on(accel_write(backend, layer, batch, keys, values));
    const int64_t group = d.query->outputs / d.key->outputs;
    pass_on(accel_attend(backend, layer, batch, queries, group, d.scale, true, attended, {}));
    finish_layer(backend, d, x, attended, hidden, inner, out);
  });
}
