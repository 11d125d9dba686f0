// The RMS norm, and rotary embedding in place with Qwen3's norm of each head fused in.
#include <cmath>

#include "runtime.h"

namespace {

constexpr int64_t kTokensPerTask = 64;

void normalise(const float* x, int64_t dim, const Norm& norm, float* out) {
  const float* weight = static_cast<const float*>(norm.weight.data);
  // Partial sums let the compiler use vectors without reordering a float sum.
  float lanes[16] = {}, squares = 0;
  int64_t whole = 0;
  for (; whole + 16 <= dim; whole += 16) {
    for (int lane = 0; lane < 16; ++lane) lanes[lane] += x[whole + lane] * x[whole + lane];
  }
  for (int64_t c = whole; c < dim; ++c) squares += x[c] * x[c];
  for (const float lane : lanes) squares += lane;
  const float inverse = 1 / std::sqrt(squares / dim + norm.eps);
  for (int64_t c = 0; c < dim; ++c) out[c] = x[c] * inverse * (norm.offset + weight[c]);
}

void rotate(float* __restrict head, int64_t half, const float* cos, const float* sin) {
  for (int64_t c = 0; c < half; ++c) {
    const float low = head[c], high = head[c + half];
    head[c] = low * cos[c] - high * sin[c];
    head[c + half] = high * cos[c + half] + low * sin[c + half];
  }
}

}  // namespace

const char* accel_norm(Span x, const Norm* norm, Span out) {
  return guarded([&] {
    const int64_t dim = norm->weight.bytes / 4;
    require(dim > 0, "the norm has no weight");
    const int64_t rows = x.bytes / (4 * dim);
    const float* in = elements<float>(x, rows * dim, "the input");
    float* result = elements<float>(out, rows * dim, "the output");
    for_each_task(ceil_div(rows, kTokensPerTask), thread_count(), [&](int64_t task, int) {
      const int64_t end = std::min(rows, (task + 1) * kTokensPerTask);
      for (int64_t row = task * kTokensPerTask; row < end; ++row)
        normalise(in + row * dim, dim, *norm, result + row * dim);
    });
  });
}

const char* accel_rope(Span x, int64_t dim, const Norm* norm, Span cos, Span sin) {
  return guarded([&] {
    require(dim > 0 && dim % 2 == 0, "the head size must be even");
    const int64_t tokens = cos.bytes / (4 * dim), heads = tokens ? x.bytes / (4 * dim * tokens) : 0;
    float* rows = elements<float>(x, tokens * heads * dim, "the input");
    const float* cosines = elements<float>(cos, tokens * dim, "cos");
    const float* sines = elements<float>(sin, tokens * dim, "sin");
    if (norm) elements<float>(norm->weight, dim, "the norm's weight");
    for_each_task(ceil_div(tokens, kTokensPerTask), thread_count(), [&](int64_t task, int) {
      const int64_t end = std::min(tokens, (task + 1) * kTokensPerTask);
      for (int64_t token = task * kTokensPerTask; token < end; ++token) {
        for (int64_t h = 0; h < heads; ++h) {
          float* head = rows + (token * heads + h) * dim;
          if (norm) normalise(head, dim, *norm, head);
          rotate(head, dim / 2, cosines + token * dim, sines + token * dim);
        }
      }
    });
  });
}
