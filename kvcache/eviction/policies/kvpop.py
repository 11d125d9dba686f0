"""KVpop (arXiv 2607.05061): each head scores a token by the attention that it has yet to get."""

import torch
import torch.nn.functional as F

from kvcache.eviction.policy import Policy, Tokens

# The width of the memory's keys and values, and of what a note tells the final layer.
CELL = 8
NOTE_PARTS = (1, CELL, CELL, CELL, CELL, 1, 1)
MEMORY_CHUNK = 64


class KVpop(Policy):
    """The stateless scorer: two layers on a token's key and value.

    `first` is `[layers, heads, 2 * dim, width]` and `last` is `[layers, heads, width,
    feature_size]`. Each has a bias with 1 in place of its inputs.
    """

    def note(self, tokens: Tokens, layers: slice = slice(None)) -> torch.Tensor:
        own = {name: weight[layers] for name, weight in self.weights.items()}
        x = torch.cat((tokens.keys.transpose(1, 2), tokens.values.transpose(1, 2)), -1)
        return F.silu(x @ own["first"] + own["first_bias"]) @ own["last"] + own["last_bias"]


class DelayedKVpop(KVpop):
    """Adds what a token reads, as it leaves the window, from an mLSTM memory of the later ones.

    `mix` is `[layers, heads, 2 * CELL, width]`, and `out` is `[layers, heads, width, 1]`.
    """

    has_memory = True
    feature_size = sum(NOTE_PARTS)
    memory_size = CELL * (CELL + 1)

    def score(
        self, notes: torch.Tensor, memory: torch.Tensor | None, delay: int
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        alone, summary, queries, *written = notes.split(NOTE_PARTS, -1)
        count = notes.shape[2] - delay
        if memory is None:
            memory = notes.new_zeros(*notes.shape[:2], CELL, CELL + 1)
            _, memory = remember(memory, *(x[:, :, :delay] for x in (queries, *written)))
        read, memory = remember(memory, queries[:, :, :count], *(x[:, :, delay:] for x in written))
        mixed = F.silu(torch.cat((read, summary[:, :, :count]), -1) @ self.weights["mix"])
        return (alone[:, :, :count] + mixed @ self.weights["out"])[..., 0], memory


def remember(
    memory: torch.Tensor,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    input_gates: torch.Tensor,
    forget_gates: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Writes each token and then reads with its query. Returns the readings and the memory.

    Args:
        memory: `[..., CELL, CELL + 1]`. The last column is the normaliser.
        queries, keys, values: `[..., tokens, CELL]`.
        input_gates, forget_gates: logits `[..., tokens, 1]`.
    """
    keys, values = keys * input_gates.sigmoid() / CELL**0.5, F.pad(values, (0, 1), value=1)
    readings = [values[..., :0, :]]
    for start in range(0, keys.shape[-2], MEMORY_CHUNK):
        own = (..., slice(start, start + MEMORY_CHUNK), slice(None))
        q, k, v, kept = queries[own], keys[own], values[own], F.logsigmoid(forget_gates[own])
        kept = kept.cumsum(-2)
        within = (q @ k.mT * (kept - kept.mT).clamp(max=0).exp()).tril()
        readings.append(within @ v + kept.exp() * (q @ memory))
        last = kept[..., -1:, :]
        memory = last.exp() * memory + (k * (last - kept).exp()).mT @ v
    read = torch.cat(readings, -2)
    return read[..., :-1] / read[..., -1:].abs().clamp(min=1), memory
