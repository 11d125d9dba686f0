// A block's greedy tokens under a Markov head. The contract is in drafters/kernels/chain.py.
#include <cmath>

#include "layers.h"

namespace {

float* floats(Span span) { return static_cast<float*>(span.data); }

}  // namespace

const char* accel_draft_tokens(int64_t backend, const MarkovHead* markov, const Chain* chains,
                               int64_t count, Span states, float hopeless, Span tokens,
                               Span confidences) {
  return guarded([&] {
    const Kernels& kernels = kernels_of(backend);
    const MarkovHead& m = *markov;
    const int64_t hidden = m.head->inputs, columns = m.head->outputs, known = m.ids.bytes / 8;
    for (const int64_t size : {count, hidden, columns, m.gate->outputs}) {
      require(size > 0 && size < (1 << 20), "a size is out of range");
    }
    require(known > 0 && known <= columns, "the ids do not fit the head");
    const int64_t* ids = elements<int64_t>(m.ids, known, "the ids");
    const int64_t slots = states.bytes / (4 * count * hidden);
    const float* all = elements<float>(states, count * slots * hidden, "the states");
    int64_t* chosen = elements<int64_t>(tokens, count * slots, "the tokens");
    float* sureness = elements<float>(confidences, count * slots, "the confidences");
    std::fill_n(chosen, count * slots, -1);

    std::vector<int64_t> open, previous;
    std::vector<float> chances(count, 1);
    int64_t most_extras = 0;
    for (int64_t row = 0; row < count; ++row) {
      const int64_t extras = chains[row].extra_ids.bytes / 8;
      elements<int64_t>(chains[row].extra_ids, extras, "the extra ids");
      elements<float>(chains[row].extra_rows, extras * hidden, "the extra rows");
      most_extras = std::max(most_extras, extras);
    }
    for (int64_t slot = 0; slot < slots; ++slot) {
      open.clear(), previous.clear();
      for (int64_t row = 0; row < count; ++row) {
        if (slot >= chains[row].limit || chances[row] <= hopeless) continue;
        open.push_back(row);
        previous.push_back(slot ? chosen[row * slots + slot - 1] : chains[row].anchor);
      }
      const int64_t rows = open.size();
      if (!rows) break;
      const auto [own, embedded, joined, inner, corrected, logits, scores] =
          activations({rows * hidden, rows * hidden, 2 * rows * hidden, rows * m.gate->outputs,
                       rows * hidden, rows * columns, round_up(known + most_extras, kMaxLanes)});
      pass_on(accel_rows(backend, m.embedding, {previous.data(), 8 * rows}, embedded));
      for (int64_t i = 0; i < rows; ++i) {
        const float* state = all + (open[i] * slots + slot) * hidden;
        std::copy_n(state, hidden, floats(own) + i * hidden);
        float* tail = std::copy_n(state, hidden, floats(joined) + 2 * i * hidden);
        for (int64_t c = 0; c < hidden; ++c) tail[c] = floats(embedded)[i * hidden + c] * m.scale;
      }
      const Projection gated[] = {{m.gate, inner}, {m.up, {}}};
      const Projection down{m.down, corrected}, head{m.head, logits};
      pass_on(accel_linear(backend, joined, &m.norm, gated, 2, kSilu, {}));
      pass_on(accel_linear(backend, inner, nullptr, &down, 1, kNoGate, own));
      pass_on(accel_linear(backend, corrected, nullptr, &head, 1, kNoGate, {}));

      for (int64_t i = 0; i < rows; ++i) {
        const Chain& chain = chains[open[i]];
        const int64_t extras = chain.extra_ids.bytes / 8, at = open[i] * slots + slot;
        float* tail = std::copy_n(floats(logits) + i * columns, known, floats(scores));
        kernels.dots(floats(corrected) + i * hidden, floats(chain.extra_rows), extras, hidden,
                     hidden, tail);
        const int64_t best = std::max_element(floats(scores), tail + extras) - floats(scores);
        const float mass =
            kernels.exponentiate(floats(scores), known + extras, floats(scores)[best], kLog2E);
        chosen[at] = best < known ? ids[best]
                                  : static_cast<const int64_t*>(chain.extra_ids.data)[best - known];
        chances[open[i]] *= sureness[at] = mass >= 1 ? 1 / mass : 0;
      }
    }
  });
}
