// Helpers shared by the calls that run a whole layer.
#pragma once

#include <array>

#include "runtime.h"

inline void pass_on(const char* message) { require(!message, message); }

inline const Norm* if_present(const Norm& norm) { return norm.weight.bytes ? &norm : nullptr; }

// A distinct type, so that the operators' scratch memory does not overlap it.
struct Activation {
  float value;
};

// Buffers of `counts` floats, valid until this thread's next layer.
template <size_t N>
std::array<Span, N> activations(const int64_t (&counts)[N]) {
  int64_t total = 0;
  for (const int64_t count : counts) total += count;
  Activation* next = scratch<Activation>(total);
  std::array<Span, N> buffers;
  for (size_t i = 0; i < N; next += counts[i++]) buffers[i] = {next, 4 * counts[i]};
  return buffers;
}

// The output projection and the MLP, each with its residual.
inline void finish_layer(int64_t backend, const Decoder& d, Span x, Span attended, Span hidden,
                         Span inner, Span out) {
  const Projection output{d.output, hidden}, down{d.down, out};
  const Projection gated[] = {{d.gate, inner}, {d.up, {}}};
  pass_on(accel_linear(backend, attended, nullptr, &output, 1, kNoGate, x));
  pass_on(accel_linear(backend, hidden, &d.mlp_norm, gated, 2, d.activation, {}));
  pass_on(accel_linear(backend, inner, nullptr, &down, 1, kNoGate, hidden));
}
