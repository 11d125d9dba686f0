// Looks rows up in a tiled matrix.
#include "matrix.h"

const char* accel_rows(int64_t backend, const Matrix* given, Span ids, Span out) {
  return guarded([&] {
    const Kernels& kernels = kernels_of(backend);
    const Matrix& matrix = given->exact ? *given->exact : *given;
    const Panels panels(matrix), left = matrix.left ? Panels(*matrix.left) : Panels();
    const float* right = matrix.left ? checked_right(matrix) : nullptr;
    const int64_t count = ids.bytes / 8, inputs = matrix.inputs;
    const int64_t* wanted = elements<int64_t>(ids, count, "the ids");
    float* rows = elements<float>(out, count * inputs, "the output");
    for (int64_t i = 0; i < count; ++i) {
      require(wanted[i] >= 0 && wanted[i] < matrix.outputs, "an id is out of range");
    }
    constexpr int64_t kRowsPerTask = 16;
    for_each_task(ceil_div(count, kRowsPerTask), thread_count(), [&](int64_t task, int) {
      for (int64_t i = task * kRowsPerTask; i < std::min(count, (task + 1) * kRowsPerTask); ++i) {
        float *row = rows + i * inputs, shares[kMaxRank];
        panels.read_row(kernels, wanted[i], row);
        if (right) left.read_row(kernels, wanted[i], shares);
        for (int64_t k = 0; right && k < matrix.left->inputs; ++k) {
          for (int64_t c = 0; c < inputs; ++c) row[c] += shares[k] * right[k * inputs + c];
        }
      }
    });
  });
}
