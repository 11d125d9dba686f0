// A matrix whose sizes have been checked. It ignores a head's low-rank part and exact table.
#pragma once

#include <tuple>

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
    rotation_ = optional_elements<float>(matrix.rotation, inputs_, "the rotation");
    require(!rotation_ || inputs_ % kRotationBlock == 0,
            "a rotation needs a multiple of 32 inputs");
    require(matrix.activation_bits == 8 || matrix.activation_bits == 16,
            "activations have 8 or 16 bits");
    rotation_digest_ = matrix.rotation_digest;
    const int64_t scale_bytes = kPanelOutputs * (type_ == kCellCodes ? 4 : 1);
    packed_ = {tiles_,
               elements<uint8_t>(matrix.scales, count * padded / group * scale_bytes, "the scales"),
               bytes * kTileOutputs / kPanelOutputs,
               scale_bytes,
               type_,
               bits,
               static_cast<int>(group),
               static_cast<int>(matrix.activation_bits),
               matrix.unit,
               matrix.centre};
    if (type_ == kCellCodes) packed_.unit = 1.f / (1 << bits);
    // The kernels read these scales as float16, and an E2M1 code as twice its value, plus 12.
    if (type_ == kSignedCodes) packed_.unit *= 0x1p18f;
    if (type_ == kFloat4Codes) packed_.unit *= 0x1p7f, packed_.centre = 12;
  }

  // The room for each row of a block of activations.
  int64_t row_bytes() const { return round_up(padded * (group ? 3 : 4), 64); }

  bool takes_blocks_of(const Panels& other) const {
    if (!group || !other.group) return group == other.group;
    auto form = [](const Panels& x) {
      return std::tie(x.type_, x.group, x.rotation_digest_, x.packed_.bits, x.packed_.centre,
                      x.packed_.activation_bits);
    };
    return form(*this) == form(other);
  }

  // Writes `x` into one row of a block. `spare` has room for `padded` floats.
  void prepare(const Kernels& kernels, const float* x, const Norm* norm, int rows, int row,
               void* block, float* spare) const {
    if (!group)
      return kernels.interleave(x, inputs_, norm, rows,
                                static_cast<float*>(block) + row * kInputRun);
    if (norm || rotation_ || padded > inputs_) {
      kernels.interleave(x, inputs_, norm, 1, spare);
      std::fill(spare + inputs_, spare + padded, 0.f);
      if (rotation_) kernels.mix(spare, inputs_, rotation_, nullptr);
      x = spare;
    }
    kernels.round_row(x, padded, packed_, rows, row, block);
  }

  void multiply(const Kernels& kernels, void* block, int rows, int64_t panel, float* out) const {
    if (group) return kernels.multiply_packed(block, rows, packed(panel), padded / group, out);
    kernels.multiply(static_cast<float*>(block), rows, tiles_ + panel * bytes, padded, type_, out);
  }

  void read_row(const Kernels& kernels, int64_t row, float* out) const {
    const int64_t panel = row / kPanelOutputs, output = row % kPanelOutputs;
    if (!group) return kernels.read_row(tiles_ + panel * bytes, output, inputs_, type_, out);
    kernels.read_packed_row(packed(panel), output, inputs_, out);
    if (rotation_) kernels.mix(out, inputs_, nullptr, rotation_);
  }

  int64_t count, bytes, padded, group = 0;  // floats have no group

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
  const float* rotation_ = nullptr;
  int64_t rotation_digest_ = 0;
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
