"""DSpine (arXiv 2609.36173): after every layer, each slot gets a message from the previous slot."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from drafters.dflash.blocks import Blocks
from drafters.dflash.shape import Shape, Tables
from drafters.methods.base import Choose, Guess, LossInputs, Method, guess
from quant.weights import Weight

CANDIDATES = 16
CODE_WEIGHT, CODE_WARM_UP = 0.5, 0.04
# Teacher forcing: this share of blocks gets the true predecessor in the first layers, early on.
FORCED_SHARE, FORCED_LAYERS, FORCED_UNTIL = 0.5, 3, 1 / 3
TILE_ROWS = 8192


class DSpine(Method):
    """Messages are codes: the output head's rows, whitened and reduced to `rank` channels."""

    PREFIX, IS_CAUSAL = "selected_prefix_bridge", True
    codebook: torch.Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        rank, message = self.settings.rank, max(1, self.settings.rank // 2)
        self.register_buffer("codebook", torch.zeros(shape.vocabulary, rank))
        hidden, layers = shape.hidden, shape.layer_masks
        self.reads = nn.ModuleList(nn.Linear(hidden, rank, False) for _ in layers)
        self.writes = nn.ModuleList(nn.Linear(message, hidden, False) for _ in layers)
        self.prev, self.predecessor_gate = (nn.Linear(rank, message, False) for _ in range(2))
        self.gate = nn.Linear(rank, message)
        self.register_state_dict_post_hook(_stack_layers)
        self.register_load_state_dict_pre_hook(_unstack_layers)

    @torch.no_grad()
    def begin_training(self, tables: Tables, is_fresh: bool) -> None:
        if not is_fresh:
            return
        basis, codes = code_space(tables.head, len(self.codebook), self.settings.rank)
        self.codebook.copy_(codes)
        for weight in self.reads.parameters():
            weight.copy_(basis.T)
        for parameter in (*self.writes.parameters(), self.predecessor_gate.weight, self.gate.bias):
            parameter.zero_()

    def loss(self, blocks: Blocks, inputs: LossInputs) -> torch.Tensor:
        previous = self._codes(blocks.after_anchor(inputs.tokens[:, :-1]))
        share = FORCED_SHARE * min(1, max(0, 2 - 2 * inputs.progress / FORCED_UNTIL))
        is_forced = inputs.uniform(len(previous), 1, 1) < share
        streams, pre_write, codes = self._run(blocks, (is_forced, previous))
        logits = blocks.logits(blocks.norm(streams[-1]))
        base_loss = inputs.loss(logits)

        among = logits.detach().topk(min(CANDIDATES, logits.shape[2]), sorted=False).indices
        states = blocks.norm(self._write(-1, pre_write, codes, previous))
        rows = blocks.head_rows(blocks.ids.gather(2, among))
        refined = inputs.loss((rows * states[:, :, None]).sum(3), among)

        true_codes = self.codebook[inputs.tokens]
        code_loss = sum(
            inputs.mean(1 - F.cosine_similarity(read(stream).float(), true_codes, dim=2))
            for read, stream in zip(self.reads, streams, strict=True)
        )
        weight = CODE_WEIGHT * min(1, inputs.progress / CODE_WARM_UP) * base_loss.detach()
        return base_loss + refined + weight * code_loss

    def draft(self, blocks: Blocks, choose: Choose) -> list[Guess]:
        streams, pre_write, codes = self._run(blocks)
        logits = blocks.logits(blocks.norm(streams[-1]))
        best, among = logits.topk(min(CANDIDATES, logits.shape[2]))
        ids = blocks.ids.gather(2, among)
        tables = self._transitions(blocks, pre_write, codes, ids)
        # Mask the padding columns.
        tables = tables.masked_fill(best[:, 1:, None].isinf(), -torch.inf)
        rows, block_ids = [best[:, :1]], torch.arange(len(ids), device=ids.device)
        columns = [choose(rows[0], ids[:, :1], 0)]
        for slot, table in enumerate(tables.unbind(1), 1):
            rows.append(table[block_ids[:, None], columns[-1]])
            columns.append(choose(rows[-1], ids[:, slot : slot + 1], slot))
        chosen = torch.cat(columns, 1)
        walked = Guess(ids.gather(2, chosen[..., None])[..., 0], torch.cat(rows, 1), chosen, ids)
        return [guess(blocks, logits), walked]

    def _transitions(
        self, blocks: Blocks, pre_write: torch.Tensor, codes: torch.Tensor, ids: torch.Tensor
    ) -> torch.Tensor:
        """The transition cache: each slot's candidates, after each candidate of the slot before.

        It recomputes only the last write. `ids` is `[n, drafts, k]`, and the result
        `[n, drafts - 1, k, k]`.
        """
        previous = self._codes(ids[:, :-1]).to(codes.dtype)
        streams = self._write(-1, pre_write[:, 1:, None], codes[:, 1:, None], previous)
        return blocks.norm(streams) @ blocks.head_rows(ids[:, 1:]).mT

    def _run(
        self, blocks: Blocks, forced: tuple[torch.Tensor, torch.Tensor] | None = None
    ) -> tuple[list[torch.Tensor], torch.Tensor, torch.Tensor]:
        """Each layer's output at the drafting slots; the last one's pre-write states and codes."""
        x, streams = blocks.masked(), []
        anchor = self._codes(blocks.anchors[:, None])
        for index, read in enumerate(self.reads):
            x = blocks.layer(index, x)
            pre_write = x[:, 1:]
            codes = F.rms_norm(read(pre_write), (self.settings.rank,), eps=1e-6)
            previous = torch.cat((anchor.to(codes.dtype), codes[:, :-1]), 1)
            if forced and index < min(FORCED_LAYERS, len(self.reads) - 1):
                previous = torch.where(*forced, previous)
            streams.append(self._write(index, pre_write, codes, previous))
            x = torch.cat((x[:, :1], streams[-1]), 1)
        return streams, pre_write, codes

    def _write(
        self, index: int, x: torch.Tensor, codes: torch.Tensor, previous: torch.Tensor
    ) -> torch.Tensor:
        """Adds to `x` `[..., hidden]` its predecessors' message. The codes are `[..., rank]`."""
        gate = torch.sigmoid(self.gate(codes) + self.predecessor_gate(previous))
        size = x.norm(dim=-1, keepdim=True) * x.shape[-1] ** -0.5
        return x + size * self.writes[index](gate * self.prev(previous))

    def _codes(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.codebook[tokens].float() * self.settings.rank**0.5


def code_space(head: Weight, tokens: int, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The principal axes `[hidden, rank]` of the head's rows, and the codes `[tokens, rank]`."""
    tiles = torch.arange(tokens, device=head.data.device).split(TILE_ROWS)

    def unit(ids: torch.Tensor) -> torch.Tensor:
        return F.normalize(head.rows(ids).float(), dim=1)

    mean = torch.stack([unit(ids).sum(0) for ids in tiles]).sum(0) / tokens
    gram = mean.new_zeros(len(mean), len(mean))
    for ids in tiles:
        gram.addmm_((rows := unit(ids) - mean).T, rows)
    values, vectors = (part[..., -rank:] for part in torch.linalg.eigh(gram))
    whitening = vectors * values.clamp(min=1e-12).rsqrt()
    return vectors, torch.cat([F.normalize((unit(ids) - mean) @ whitening) for ids in tiles])


def _stack_layers(module: DSpine, state: dict[str, Any], prefix: str, _: Any) -> None:
    """The authors store all layers' matrices together."""
    reads, writes = (
        torch.stack([state.pop(f"{prefix}{kind}.{i}.weight") for i in range(len(module.reads))])
        for kind in ("reads", "writes")
    )
    state[f"{prefix}early_read_weights"] = reads[:-1].clone()
    state[f"{prefix}read_weight"] = reads[-1].clone()
    state[f"{prefix}feature_write_weights"] = writes


def _unstack_layers(module: DSpine, state: dict[str, Any], prefix: str, *_: Any) -> None:
    reads = (*state.pop(f"{prefix}early_read_weights"), state.pop(f"{prefix}read_weight"))
    writes = state.pop(f"{prefix}feature_write_weights")
    for kind, weights in (("reads", reads), ("writes", writes)):
        state.update({f"{prefix}{kind}.{i}.weight": weight for i, weight in enumerate(weights)})
