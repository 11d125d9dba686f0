// Looks rows up in a tiled matrix.
#include "matrix.h"

const char* accel_rows(int64_t form, const Matrix* matrix, Span ids, Span out) {
  return guarded([&] {
    const Kernels& kernels = kernels_of(form);
    const Panels panels(*matrix);
    const int64_t count = ids.bytes / 8, inputs = matrix->inputs;
    const int64_t* wanted = elements<int64_t>(ids, count, "the ids");
    float* rows = elements<float>(out, count * inputs, "the output");
    for (int64_t i = 0; i < count; ++i) {
      require(wanted[i] >= 0 && wanted[i] < matrix->outputs, "an id is out of range");
    }
    constexpr int64_t kRowsPerTask = 16;
    for_each_task(ceil_div(count, kRowsPerTask), thread_count(), [&](int64_t task, int) {
      for (int64_t i = task * kRowsPerTask; i < std::min(count, (task + 1) * kRowsPerTask); ++i) {
        kernels.read_row(panels[wanted[i] / kPanelOutputs], wanted[i] % kPanelOutputs, inputs,
                         matrix->type, rows + i * inputs);
      }
    });
  });
}
