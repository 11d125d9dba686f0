// A packed head's logits. The contract is in quant/head.py.
#include "largest.h"
#include "matrix.h"

namespace {

// Distinct types, so that the linear layer's scratch memory does not overlap them.
struct Value {
  float value;
};

void recompute_largest(const Kernels& kernels, const float* x, int64_t rows, const Matrix& head,
                       float* logits) {
  const Panels exact(*head.exact);
  const int64_t inputs = head.inputs, outputs = head.outputs,
                count = std::min(head.shortlist, outputs);
  require(head.exact->inputs == inputs && head.exact->outputs == outputs && count > 0,
          "the exact table does not fit the head");
  const float* bias = optional_elements<float>(head.bias, outputs, "the bias");
  const int threads = thread_count();
  std::vector<Candidate> chosen(rows * count);
  for_each_task(rows, threads, [&](int64_t row, int) {
    find_largest(logits + row * outputs, outputs, count, &chosen[row * count]);
  });
  float* buffers = &scratch<Value>(threads * inputs)->value;
  for_each_task(rows * count, threads, [&](int64_t task, int thread) {
    const int64_t row = task / count, id = chosen[task].second;
    float *own = buffers + thread * inputs, logit;
    exact.read_row(kernels, id, own);
    kernels.dots(x + row * inputs, own, 1, 0, inputs, &logit);
    logits[row * outputs + id] = logit + (bias ? bias[id] : 0);
  });
}

}  // namespace

void project_head(const Kernels& kernels, Span x, const Matrix& head, Span out) {
  const Projection codes{&head, out};
  project(kernels, x, nullptr, &codes, 1, kNoGate, {});
  const int64_t inputs = head.inputs, rows = x.bytes / (4 * inputs);
  const float* states = static_cast<const float*>(x.data);
  if (head.left) {
    const float* right = checked_right(head);
    const int64_t rank = head.left->inputs;
    float* narrow = &scratch<Value>(rows * rank)->value;
    for (int64_t row = 0; row < rows; ++row) {
      kernels.dots(states + row * inputs, right, rank, inputs, inputs, narrow + row * rank);
    }
    const Projection low_rank{head.left, out};
    project(kernels, {narrow, 4 * rows * rank}, nullptr, &low_rank, 1, kNoGate, out);
  }
  if (head.exact) recompute_largest(kernels, states, rows, head, static_cast<float*>(out.data));
}
