// Rotary embedding in place, with the per-head norm of Qwen3 and Gemma 3 fused in.
#include <cmath>

#include "runtime.h"

namespace {

constexpr int64_t kTokensPerTask = 64;

void normalise(float* head, int64_t dim, const Norm& norm) {
  const float* weight = static_cast<const float*>(norm.weight.data);
  float squares = 0;
  for (int64_t c = 0; c < dim; ++c) squares += head[c] * head[c];
  const float inverse = 1 / std::sqrt(squares / dim + norm.eps);
  for (int64_t c = 0; c < dim; ++c) head[c] = head[c] * inverse * (norm.offset + weight[c]);
}

void rotate(float* __restrict head, int64_t half, const float* cos, const float* sin) {
  for (int64_t c = 0; c < half; ++c) {
    const float low = head[c], high = head[c + half];
    head[c] = low * cos[c] - high * sin[c];
    head[c + half] = high * cos[c + half] + low * sin[c + half];
  }
}

}  // namespace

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
          if (norm) normalise(head, dim, *norm);
          rotate(head, dim / 2, cosines + token * dim, sines + token * dim);
        }
      }
    });
  });
}
