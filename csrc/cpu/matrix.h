// A matrix whose sizes have been checked.
#pragma once

#include "runtime.h"

struct Panels {
  Panels() = default;

  explicit Panels(const Matrix& matrix) {
    require(matrix.inputs > 0 && matrix.inputs < (1 << 24), "the number of inputs is out of range");
    require(matrix.outputs > 0 && matrix.outputs < (1 << 24),
            "the number of outputs is out of range");
    require(matrix.type >= kBFloat16 && matrix.type <= kFloat32, "unknown weight type");
    bytes = kPanelOutputs * round_up(matrix.inputs, kInputRun) * (matrix.type == kFloat32 ? 4 : 2);
    count = ceil_div(matrix.outputs, kPanelOutputs);
    first = elements<uint8_t>(matrix.tiles, count * bytes, "the weight");
  }

  const uint8_t* operator[](int64_t panel) const { return first + panel * bytes; }

  const uint8_t* first;
  int64_t bytes, count;
};
