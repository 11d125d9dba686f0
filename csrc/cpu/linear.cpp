// Linear layers on tiled weights, with the norm before and the gate or residual after fused in.
#include "matrix.h"

namespace {

constexpr int kMaxProjections = 3;
// A thread keeps this much of the activations in its L2 cache while the weights stream past.
constexpr int64_t kChunkBytes = 384 << 10;
constexpr int64_t kMinChunkRows = 48;
// Long enough for the prefetchers, and short enough to balance the threads.
constexpr int64_t kTaskBytes = 256 << 10;

struct Operand {
  Panels panels;
  const float* bias;
  float* out;
  int64_t outputs;
};

struct alignas(64) LoadedChunk {
  int64_t index;
};

class Linear {
 public:
  Linear(const Kernels& kernels, Span x, const Norm* norm, const Projection* projections,
         int64_t count, int64_t gate, Span residual)
      : kernels_(kernels), norm_(norm), gate_(gate), results_(gate ? 1 : count) {
    require(gate >= kNoGate && gate <= kGeluTanh, "unknown gate");
    inputs_ = projections[0].matrix->inputs;
    require(inputs_ > 0 && inputs_ < (1 << 24), "the number of inputs is out of range");
    rows_ = x.bytes / (4 * inputs_);
    x_ = elements<float>(x, rows_ * inputs_, "the input");
    if (norm) elements<float>(norm->weight, inputs_, "the norm's weight");
    for (int i = 0; i < count; ++i) operands_[i] = checked(projections[i], i < results_);
    padded_ = operands_[0].panels.padded;
    for (int i = 1; i < count; ++i) {
      require(operands_[i].panels.group == operands_[0].panels.group,
              "joined projections differ in their groups");
      require(projections[i].matrix->rotation_digest == projections[0].matrix->rotation_digest,
              "joined projections differ in their rotations");
    }
    require(!gate || (count == 2 && operands_[0].outputs == operands_[1].outputs),
            "a gate needs two projections of one size");
    require(!residual.bytes || results_ == 1, "a residual needs a single output");
    residual_ = optional_elements<float>(residual, rows_ * operands_[0].outputs, "the residual");
  }

  void run() const {
    if (!rows_) return;
    const int threads = thread_count();
    const int64_t chunk_rows =
        std::min(rows_, round_up(std::max(kChunkBytes / (4 * padded_), kMinChunkRows), kBlockRows));
    int64_t panels = 0;
    for (int i = 0; i < results_; ++i) panels += operands_[i].panels.count;
    const int64_t per_task = std::max<int64_t>(
        1, std::min(kTaskBytes / operands_[0].panels.bytes, panels / (8 * threads)));
    const int64_t tasks_per_chunk = ceil_div(panels, per_task);

    // Each thread interleaves its own copy of a chunk, which spares a barrier.
    const int64_t room = (chunk_rows + 1) * padded_;
    float* copies = scratch<float>(threads * room);
    LoadedChunk* loaded = scratch<LoadedChunk>(threads);
    std::fill_n(loaded, threads, LoadedChunk{-1});
    for_each_task(
        ceil_div(rows_, chunk_rows) * tasks_per_chunk, threads, [&](int64_t task, int thread) {
          const int64_t chunk = task / tasks_per_chunk, first_row = chunk * chunk_rows;
          const int64_t rows = std::min(chunk_rows, rows_ - first_row);
          float* copy = copies + thread * room;
          if (loaded[thread].index != chunk) interleave(first_row, rows, copy);
          loaded[thread].index = chunk;
          const int64_t first = task % tasks_per_chunk * per_task;
          for (int64_t panel = first; panel < std::min(first + per_task, panels); ++panel) {
            multiply(copy, first_row, rows, panel);
          }
        });
  }

 private:
  Operand checked(const Projection& projection, bool has_result) const {
    const Matrix& matrix = *projection.matrix;
    require(matrix.inputs == inputs_, "joined projections differ in their number of inputs");
    return {Panels(matrix), optional_elements<float>(matrix.bias, matrix.outputs, "the bias"),
            has_result ? elements<float>(projection.out, rows_ * matrix.outputs, "the output")
                       : nullptr,
            matrix.outputs};
  }

  // Cuts rows into blocks of nearly equal height, since a short last block wastes registers.
  template <class Visit>
  void for_each_block(int64_t rows, Visit visit) const {
    const int64_t blocks = ceil_div(rows, kBlockRows);
    for (int64_t block = 0, begin = 0; block < blocks; ++block) {
      const int height = static_cast<int>(ceil_div(rows - begin, blocks - block));
      visit(begin, height);
      begin += height;
    }
  }

  // There is room for one more row after `rows`.
  void interleave(int64_t first_row, int64_t rows, float* copy) const {
    const Panels& panels = operands_[0].panels;
    float* normed = copy + rows * padded_;
    if (panels.group) std::fill(normed + inputs_, normed + padded_, 0.f);
    for_each_block(rows, [&](int64_t begin, int height) {
      float* block = copy + begin * padded_;
      for (int row = 0; row < height; ++row) {
        const float* x = x_ + (first_row + begin + row) * inputs_;
        if (panels.group) {
          kernels_.interleave(x, inputs_, norm_, 1, normed);
          if (panels.rotation) kernels_.mix(normed, inputs_, panels.rotation, nullptr);
          kernels_.round_row(normed, padded_, panels.group, height, row,
                             panels.rounded(block, height));
        } else {
          kernels_.interleave(x, inputs_, norm_, height, block + row * kInputRun);
        }
      }
    });
  }

  void multiply(float* copy, int64_t first_row, int64_t rows, int64_t panel) const {
    const Operand* operand = operands_;
    for (; panel >= operand->panels.count; ++operand) panel -= operand->panels.count;
    const int64_t column = panel * kPanelOutputs;
    const int width = std::min<int64_t>(kPanelOutputs, operand->outputs - column);

    for_each_block(rows, [&](int64_t begin, int height) {
      alignas(64) float products[2][kBlockRows * kPanelOutputs];
      for (int i = 0; i < (gate_ ? 2 : 1); ++i) {
        const Operand& factor = operand[i];
        factor.panels.multiply(kernels_, copy + begin * padded_, height, panel, products[i]);
        for (int row = 0; factor.bias && row < height; ++row) {
          for (int c = 0; c < width; ++c)
            products[i][row * kPanelOutputs + c] += factor.bias[column + c];
        }
      }
      if (gate_) kernels_.apply_gate(products[0], products[1], height * kPanelOutputs, gate_);
      for (int row = 0; row < height; ++row) {
        const int64_t at = (first_row + begin + row) * operand->outputs + column;
        const float* product = products[0] + row * kPanelOutputs;
        if (residual_) {
          for (int c = 0; c < width; ++c) operand->out[at + c] = residual_[at + c] + product[c];
        } else {
          std::copy_n(product, width, operand->out + at);
        }
      }
    });
  }

  const Kernels& kernels_;
  const Norm* norm_;
  int64_t gate_, results_, inputs_, padded_, rows_;
  const float *x_, *residual_;
  Operand operands_[kMaxProjections];
};

}  // namespace

void project(const Kernels& kernels, Span x, const Norm* norm, const Projection* projections,
             int64_t count, int64_t gate, Span residual) {
  Linear(kernels, x, norm, projections, count, gate, residual).run();
}

const char* accel_linear(int64_t backend, Span x, const Norm* norm, const Projection* projections,
                         int64_t count, int64_t gate, Span residual) {
  return guarded([&] {
    require(count >= 1 && count <= kMaxProjections, "a call takes one to three projections");
    const bool has_head = std::any_of(projections, projections + count, [](const Projection& own) {
      return own.matrix->left || own.matrix->exact;
    });
    if (!has_head) return project(kernels_of(backend), x, norm, projections, count, gate, residual);
    require(count == 1 && !norm && !gate && !residual.bytes, "a head takes a call of its own");
    project_head(kernels_of(backend), x, *projections->matrix, projections->out);
  });
}

const char* accel_product(int64_t backend, const Matrix* matrix, void* x, int64_t x_bytes,
                          void* out, int64_t out_bytes) {
  const Projection projection{matrix, {out, out_bytes}};
  return accel_linear(backend, {x, x_bytes}, nullptr, &projection, 1, kNoGate, {});
}
