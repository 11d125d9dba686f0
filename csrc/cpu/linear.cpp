// Linear layers on tiled weights, with the norm before and the gate or residual after fused in.
#include <array>

#include "matrix.h"

namespace {

constexpr int kMaxProjections = 3;
// A thread keeps this much of the activations in its L2 cache while the weights stream past.
constexpr int64_t kChunkBytes = 384 << 10;
constexpr int64_t kMinChunkRows = 48;
// Activations are prepared this much at a time, which bounds the scratch memory.
constexpr int64_t kBatchBytes = 8 << 20;

struct Operand {
  Panels panels;
  const float* bias;
  // An adapter's term, [rows, outputs], or null.
  const float* update;
  float* out;
  int64_t outputs;
  // Where its activations lie within a row's room. Operands that take the same ones share them.
  int64_t place;
  bool prepares;
};

// Distinct types, so that each gets scratch memory of its own.
struct Prepared {
  uint8_t byte;
};
struct Thin {
  float value;
};
struct Update {
  float value;
};
using Updates = std::array<const float*, kMaxProjections>;

// Rows, cut into blocks of nearly equal height, since a short last block wastes registers.
struct Blocks {
  int64_t first_row, rows, count;
  Prepared* room;

  int64_t begin(int64_t block) const { return rows * block / count; }
  int height(int64_t block) const { return static_cast<int>(begin(block + 1) - begin(block)); }
};

class Linear {
 public:
  Linear(const Kernels& kernels, Span x, const Norm* norm, const Projection* projections,
         int64_t count, int64_t gate, Span residual, const Updates& updates = {})
      : kernels_(kernels), norm_(norm), gate_(gate), count_(count), results_(gate ? 1 : count) {
    require(gate >= kNoGate && gate <= kGeluTanh, "unknown gate");
    inputs_ = projections[0].matrix->inputs;
    require(inputs_ > 0 && inputs_ < (1 << 24), "the number of inputs is out of range");
    rows_ = x.bytes / (4 * inputs_);
    x_ = elements<float>(x, rows_ * inputs_, "the input");
    if (norm) elements<float>(norm->weight, inputs_, "the norm's weight");
    for (int i = 0; i < count; ++i) add(projections[i], updates[i], i);
    require(!gate || (count == 2 && operands_[0].outputs == operands_[1].outputs),
            "a gate needs two projections of one size");
    require(!residual.bytes || results_ == 1, "a residual needs a single output");
    residual_ = optional_elements<float>(residual, rows_ * operands_[0].outputs, "the residual");
  }

  void run() const {
    const int threads = thread_count();
    const int64_t chunk_blocks =
        ceil_div(std::max(kChunkBytes / row_bytes_, kMinChunkRows), kBlockRows);
    const int64_t batch_rows =
        round_up(ceil_div(kBatchBytes, row_bytes_), chunk_blocks * kBlockRows);
    int64_t panels = 0;
    for (int i = 0; i < results_; ++i) panels += operands_[i].panels.count;
    for (int64_t first = 0, batches = ceil_div(rows_, batch_rows); batches; --batches) {
      const int64_t rows = (rows_ - first) / batches;
      const Blocks blocks{first, rows, ceil_div(rows, kBlockRows),
                          scratch<Prepared>(rows * row_bytes_)};
      prepare(blocks, threads);
      const int64_t chunks = ceil_div(blocks.count, chunk_blocks);
      for_each_task_in_order(chunks * panels, threads, [&](int64_t task) {
        const int64_t chunk = task / panels, end = blocks.count * (chunk + 1) / chunks;
        for (int64_t block = blocks.count * chunk / chunks; block < end; ++block)
          multiply(blocks, block, task % panels);
      });
      first += rows;
    }
  }

 private:
  void add(const Projection& projection, const float* update, int index) {
    const Matrix& matrix = *projection.matrix;
    require(matrix.inputs == inputs_, "joined projections differ in their number of inputs");
    Operand& own = operands_[index];
    own = {Panels(matrix),
           optional_elements<float>(matrix.bias, matrix.outputs, "the bias"),
           update,
           index < results_ ? elements<float>(projection.out, rows_ * matrix.outputs, "the output")
                            : nullptr,
           matrix.outputs,
           row_bytes_,
           true};
    for (const Operand* earlier = operands_; earlier < &own; ++earlier) {
      if (own.panels.takes_blocks_of(earlier->panels))
        own.place = earlier->place, own.prepares = false;
    }
    if (own.prepares) row_bytes_ += own.panels.row_bytes();
  }

  Prepared* activations(const Blocks& blocks, int64_t block, const Operand& operand) const {
    return blocks.room + blocks.begin(block) * row_bytes_ + blocks.height(block) * operand.place;
  }

  void prepare(const Blocks& blocks, int threads) const {
    const int64_t room = round_up(row_bytes_ / 3, kMaxLanes);
    float* spare = scratch<float>(threads * room);
    for_each_task(blocks.count, threads, [&](int64_t block, int thread) {
      const float* x = x_ + (blocks.first_row + blocks.begin(block)) * inputs_;
      for (int row = 0, height = blocks.height(block); row < height; ++row, x += inputs_) {
        for (const Operand* own = operands_; own < operands_ + count_; ++own) {
          if (!own->prepares) continue;
          own->panels.prepare(kernels_, x, norm_, height, row, activations(blocks, block, *own),
                              spare + thread * room);
        }
      }
    });
  }

  void multiply(const Blocks& blocks, int64_t block, int64_t panel) const {
    const Operand* operand = operands_;
    for (; panel >= operand->panels.count; ++operand) panel -= operand->panels.count;
    const int64_t column = panel * kPanelOutputs,
                  first_row = blocks.first_row + blocks.begin(block);
    const int width = std::min<int64_t>(kPanelOutputs, operand->outputs - column);
    const int height = blocks.height(block);

    alignas(64) float products[2][kBlockRows * kPanelOutputs];
    for (int i = 0; i < (gate_ ? 2 : 1); ++i) {
      const Operand& factor = operand[i];
      factor.panels.multiply(kernels_, activations(blocks, block, factor), height, panel,
                             products[i]);
      for (int row = 0; factor.bias && row < height; ++row) {
        for (int c = 0; c < width; ++c)
          products[i][row * kPanelOutputs + c] += factor.bias[column + c];
      }
      for (int row = 0; factor.update && row < height; ++row) {
        const float* update = factor.update + (first_row + row) * factor.outputs + column;
        for (int c = 0; c < width; ++c) products[i][row * kPanelOutputs + c] += update[c];
      }
    }
    if (gate_) kernels_.apply_gate(products[0], products[1], height * kPanelOutputs, gate_);
    for (int row = 0; row < height; ++row) {
      const int64_t at = (first_row + row) * operand->outputs + column;
      const float* product = products[0] + row * kPanelOutputs;
      if (residual_) {
        for (int c = 0; c < width; ++c) operand->out[at + c] = residual_[at + c] + product[c];
      } else {
        std::copy_n(product, width, operand->out + at);
      }
    }
  }

  const Kernels& kernels_;
  const Norm* norm_;
  int64_t gate_, count_, results_, inputs_, rows_, row_bytes_ = 0;
  const float *x_, *residual_;
  Operand operands_[kMaxProjections];
};

// Each adapter's term. They last until the next call on this thread.
Updates updates_of(const Kernels& kernels, Span x, const Norm* norm, const Projection* projections,
                   int64_t count) {
  int64_t floats[kMaxProjections] = {}, total = 0;
  for (int i = 0; i < count; ++i) {
    const Matrix& own = *projections[i].matrix;
    if (!own.down) continue;
    require(own.up && own.down->inputs == own.inputs && own.up->inputs == own.down->outputs &&
                own.up->outputs == own.outputs,
            "the adapter does not fit the matrix");
    const Panels checked[] = {Panels(*own.down), Panels(*own.up)};
    total += floats[i] = x.bytes / (4 * own.inputs) * own.outputs;
  }
  Updates updates{};
  float* room = total ? &scratch<Update>(total)->value : nullptr;
  for (int i = 0; i < count; room += floats[i++]) {
    if (!floats[i]) continue;
    const Matrix& own = *projections[i].matrix;
    const int64_t thin_floats = floats[i] / own.outputs * own.down->outputs;
    const Projection thin{own.down, {scratch<Thin>(thin_floats), 4 * thin_floats}};
    const Projection wide{own.up, {room, 4 * floats[i]}};
    Linear(kernels, x, norm, &thin, 1, kNoGate, {}).run();
    Linear(kernels, thin.out, nullptr, &wide, 1, kNoGate, {}).run();
    updates[i] = room;
  }
  return updates;
}

// The norm goes with the first factor, which the projections share, and the rest with the second.
void project_factored(const Kernels& kernels, Span x, const Norm* norm,
                      const Projection* projections, int64_t count, int64_t gate, Span residual,
                      const Updates& updates) {
  const Matrix& first = *projections->matrix->first;
  const Panels checked(first);
  Projection seconds[kMaxProjections];
  for (int i = 0; i < count; ++i) {
    const Matrix& own = *projections[i].matrix;
    require(own.first == &first, "joined projections differ in their first factor");
    require(own.second && own.second->inputs == first.outputs, "the factors differ in their rank");
    seconds[i] = {own.second, projections[i].out};
  }
  const int64_t floats = x.bytes / (4 * first.inputs) * first.outputs;
  const Projection thin{&first, {scratch<Thin>(floats), 4 * floats}};
  Linear(kernels, x, norm, &thin, 1, kNoGate, {}).run();
  Linear(kernels, thin.out, nullptr, seconds, count, gate, residual, updates).run();
}

}  // namespace

void project(const Kernels& kernels, Span x, const Norm* norm, const Projection* projections,
             int64_t count, int64_t gate, Span residual) {
  const Updates updates = updates_of(kernels, x, norm, projections, count);
  if (projections->matrix->first)
    return project_factored(kernels, x, norm, projections, count, gate, residual, updates);
  Linear(kernels, x, norm, projections, count, gate, residual, updates).run();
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
