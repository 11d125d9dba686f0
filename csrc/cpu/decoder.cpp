// A whole decoder layer in one call. It only joins the other operators, which check their inputs.
#include "runtime.h"

namespace {

// A type of its own, so that the operators' scratch memory does not overlap it.
struct Activation {
  float value;
};

void pass_on(const char* message) { require(!message, message); }

const Norm* if_present(const Norm& norm) { return norm.weight.bytes ? &norm : nullptr; }

}  // namespace

const char* accel_decode_layer(int64_t form, const Decoder* decoder, const Layer* layer,
                               const Batch* batch, Span x, Span cos, Span sin, Span out) {
  return guarded([&] {
    const Decoder& d = *decoder;
    require(d.query->inputs > 0 && d.key->outputs > 0, "a projection is empty");
    const int64_t rows = x.bytes / (4 * d.query->inputs);
    const int64_t widths[] = {d.query->outputs, d.key->outputs,    d.value->outputs,
                              d.query->outputs, d.output->outputs, d.gate->outputs};
    int64_t total = 0;
    for (const int64_t width : widths) {
      require(width > 0 && width < (1 << 24), "the number of outputs is out of range");
      total += rows * width;
    }
    Activation* next = scratch<Activation>(total);
    Span buffers[std::size(widths)];
    for (size_t i = 0; i < std::size(widths); next += rows * widths[i++]) {
      buffers[i] = {next, 4 * rows * widths[i]};
    }
    const auto [queries, keys, values, attended, hidden, inner] = buffers;

    const Projection joined[] = {{d.query, queries}, {d.key, keys}, {d.value, values}};
    pass_on(accel_linear(form, x, &d.attention_norm, joined, 3, kNoGate, {}));
    pass_on(accel_rope(queries, layer->dim, if_present(d.query_norm), cos, sin));
    pass_on(accel_rope(keys, layer->dim, if_present(d.key_norm), cos, sin));
    pass_on(accel_write(form, layer, batch, keys, values));
    const int64_t group = d.query->outputs / d.key->outputs;
    pass_on(accel_attend(form, layer, batch, queries, group, d.scale, true, attended, {}));

    const Projection output{d.output, hidden}, down{d.down, out};
    const Projection gated[] = {{d.gate, inner}, {d.up, {}}};
    pass_on(accel_linear(form, attended, nullptr, &output, 1, kNoGate, x));
    pass_on(accel_linear(form, hidden, &d.mlp_norm, gated, 2, d.activation, {}));
    pass_on(accel_linear(form, inner, nullptr, &down, 1, kNoGate, hidden));
  });
}
