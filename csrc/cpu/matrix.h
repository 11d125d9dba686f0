// A matrix whose sizes have been checked. It ignores a head's low-rank part and exact table.
#pragma once

#include "runtime.h"

class Panels {
 public:
  Panels() = default;

  explicit Panels(const Matrix& matrix) : inputs_(matrix.inputs), type_(matrix.type) {
    require(inputs_ > 0 && inputs_ < (1 << 24), "the number of inputs is out of range");
    require(matrix.outputs > 0 && matrix.outputs < (1 << 24),
            "the number of outputs is out of range");
    require(type_ >= kBFloat16 && type_ <= kFloat4Codes, "unknown weight type");
    count = ceil_div(matrix.outputs, kPanelOutputs);
    int64_t bits = type_ == kFloat32 ? 32 : 16;
    if (type_ > kFloat32) {
      bits = matrix.bits, group = matrix.group;
      require(bits == 3 || (bits >= 2 && bits <= 8 && bits % 2 == 0),
              "codes have 2, 3, 4, 6 or 8 bits");
      require(type_ != kFloat4Codes || bits == 4, "floating-point codes have 4 bits");
      // A larger group's sums could overflow.
      require(group > 0 && group <= 256 && group % (bits == 3 ? 32 : kInputRun) == 0,
              "the group size is out of range");
    }
    padded = round_up(inputs_, group ? group : kInputRun);
    bytes = kPanelOutputs * padded * bits / 8;
    tiles_ = elements<uint8_t>(matrix.tiles, count * bytes, "the weight");
    if (!group) return;
    rotation = optional_elements<float>(matrix.rotation, inputs_, "the rotation");
    require(!rotation || inputs_ % kRotationBlock == 0, "a rotation needs a multiple of 32 inputs");
    const int64_t scale_bytes = kPanelOutputs * (type_ == kCellCodes ? 4 : 1);
    packed_ = {tiles_,
               elements<uint8_t>(matrix.scales, count * padded / group * scale_bytes, "the scales"),
               bytes * kTileOutputs / kPanelOutputs,
               scale_bytes,
               type_,
               bits,
               static_cast<int>(group),
               type_ == kCellCodes ? 1.f / (1 << bits) : matrix.unit,
               matrix.centre};
    // The kernels read an E2M1 code as twice its value, plus 12.
    if (type_ == kFloat4Codes) packed_.unit /= 2, packed_.centre = 12;
  }

  // `block` is what `interleave` or, for packed weights, `round_row` wrote.
  void multiply(const Kernels& kernels, float* block, int rows, int64_t panel, float* out) const {
    if (group)
      return kernels.multiply_packed(rounded(block, rows), rows, packed(panel), padded / group,
                                     out);
    kernels.multiply(block, rows, tiles_ + panel * bytes, padded, type_, out);
  }

  // The codes take the first half of a block's room, and the lines follow.
  Rounded rounded(float* block, int rows) const {
    return {reinterpret_cast<int16_t*>(block), block + rows * padded / 2};
  }

  void read_row(const Kernels& kernels, int64_t row, float* out) const {
    const int64_t panel = row / kPanelOutputs, output = row % kPanelOutputs;
    if (!group) return kernels.read_row(tiles_ + panel * bytes, output, inputs_, type_, out);
    kernels.read_packed_row(packed(panel), output, inputs_, out);
    if (rotation) kernels.mix(out, inputs_, nullptr, rotation);
  }

  int64_t count, bytes, padded, group = 0;  // floats have no group
  const float* rotation = nullptr;

 private:
  Packed packed(int64_t panel) const {
    Packed own = packed_;
    own.tiles += panel * bytes;
    own.scales += panel * (padded / group) * own.scale_bytes;
    return own;
  }

  int64_t inputs_, type_;
  const uint8_t* tiles_;
  Packed packed_;
};

constexpr int64_t kMaxRank = 64;

// The `right` factor of a head's low-rank part, [rank, inputs].
inline const float* checked_right(const Matrix& head) {
  const Matrix& left = *head.left;
  require(left.inputs > 0 && left.inputs <= kMaxRank && left.outputs == head.outputs,
          "the low-rank term does not fit the head");
  return elements<float>(head.right, left.inputs * head.inputs, "the low-rank term");
}

void project(const Kernels& kernels, Span x, const Norm* norm, const Projection* projections,
             int64_t count, int64_t gate, Span residual);
void project_head(const Kernels& kernels, Span x, const Matrix& head, Span out);
