// A node's likeliest children under a Markov head. The contract is in drafters/kernels/markov.py.
#include <cmath>

#include "largest.h"
#include "layers.h"

namespace {

float* floats(Span span) { return static_cast<float*>(span.data); }

}  // namespace

const char* accel_markov_children(int64_t backend, const MarkovHead* markov, Span states,
                                  Span extra_ids, Span extra_rows, int64_t slot, int64_t parent,
                                  Span draws, float temperature, Span tokens, Span chances) {
  return guarded([&] {
    const Kernels& kernels = kernels_of(backend);
    const MarkovHead& m = *markov;
    const int64_t hidden = m.head->inputs, columns = m.head->outputs, known = m.ids.bytes / 8;
    for (const int64_t size : {hidden, columns, m.gate->outputs}) {
      require(size > 0 && size < (1 << 20), "a size is out of range");
    }
    require(known > 0 && known <= columns, "the ids do not fit the head");
    const int64_t slots = states.bytes / (4 * hidden), extras = extra_ids.bytes / 8;
    require(slot >= 0 && slot < slots, "the slot is out of range");
    const float* state = elements<float>(states, slots * hidden, "the states") + slot * hidden;
    const int64_t* ids = elements<int64_t>(m.ids, known, "the ids");
    const int64_t* more_ids = elements<int64_t>(extra_ids, extras, "the extra ids");
    const float* more_rows = elements<float>(extra_rows, extras * hidden, "the extra rows");
    const int64_t wanted = tokens.bytes / 8, count = std::min(wanted, known + extras);
    int64_t* chosen = elements<int64_t>(tokens, wanted, "the tokens");
    float* sureness = elements<float>(chances, wanted, "the chances");
    require(wanted > 0, "no child is asked for");

    const auto [own, embedded, joined, inner, corrected, logits, scores] =
        activations({hidden, hidden, 2 * hidden, m.gate->outputs, hidden, columns,
                     round_up(known + extras, kMaxLanes)});
    pass_on(accel_rows(backend, m.embedding, {&parent, 8}, embedded));
    std::copy_n(state, hidden, floats(own));
    float* tail = std::copy_n(state, hidden, floats(joined));
    for (int64_t c = 0; c < hidden; ++c) tail[c] = floats(embedded)[c] * m.scale;
    const Projection gated[] = {{m.gate, inner}, {m.up, {}}};
    const Projection down{m.down, corrected}, head{m.head, logits};
    pass_on(accel_linear(backend, joined, &m.norm, gated, 2, kSilu, {}));
    pass_on(accel_linear(backend, inner, nullptr, &down, 1, kNoGate, own));
    pass_on(accel_linear(backend, corrected, nullptr, &head, 1, kNoGate, {}));
    tail = std::copy_n(floats(logits), known, floats(scores));
    kernels.dots(floats(corrected), more_rows, extras, hidden, hidden, tail);
    auto token_at = [&](int64_t at) { return at < known ? ids[at] : more_ids[at - known]; };
    for (int64_t column = 0; draws.bytes && column < known + extras; ++column) {
      const int64_t token = token_at(column);
      require(token >= 0 && token < draws.bytes / 4, "a token has no draw");
      floats(scores)[column] -= temperature * std::log(floats(draws)[token]);
    }

    std::vector<Candidate> best(count);
    sort_largest(floats(scores), known + extras, count, best.data());
    const float mass = kernels.exponentiate(floats(scores), known + extras, best[0].first, kLog2E);
    std::fill_n(sureness, wanted, 0.f);
    for (int64_t rank = 0; rank < count && mass >= 1; ++rank) {
      const auto [score, column] = best[rank];
      chosen[rank] = token_at(column);
      sureness[rank] = std::exp(score - best[0].first) / mass;
    }
  });
}
