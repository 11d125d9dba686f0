"""Drafts from a checkpoint's multi-token prediction head, which runs as a model of one layer."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from accel.errors import AccelError, explained
from accel.hf import placement
from accel.hf.adoption import adopt
from accel.hf.forward import forward_ragged
from accel.hf.graphs.runner import MAX_TOKENS
from accel.hf.layers import FusedNorm
from accel.hf.model_drafts import select_rows
from accel.hf.runtime import runtime_of
from accel.io.prediction_heads import PredictionHead
from accel.probe.anatomy import Anatomy, anatomy_of
from accel.probe.configs import auto_class, text_config
from drafters.base import FINAL, Prices, Proposal, Request
from drafters.block_drafter.drafting import MAX_BORROWED
from drafters.block_drafter.rows import RowState, copy_borrowed
from drafters.dflash.shape import Tables
from drafters.sources.steps import draft_in_steps
from kvcache.quantization.codecs import MAX_DECODE_TOKENS
from quant.kernels import linear, rms_norm
from quant.transfers import upload
from quant.weights import Weight

DRAFTS = 4
# Of a long prompt it reads only the last tokens. A row that holds too many starts afresh.
MOST_READ, MOST_HELD = 2048, 8192
# A model's threads share the buffer of its head's inputs.
_INPUTS_LOCK = threading.Lock()


def anatomy_for(head: PredictionHead) -> Anatomy:
    with explained("its head does not fit its config", ValueError, TypeError):
        return anatomy_of(head.layer_config(MAX_TOKENS))


def row_bytes(head: PredictionHead, itemsize: int) -> int:
    """What a row may hold: its K and V, twice while they grow, and hidden states that wait."""
    cache = anatomy_for(head).spec.bfloat16_bytes(MOST_HELD) * itemsize
    return int(cache + 2 * MOST_READ * text_config(head.config).hidden_size * itemsize)


class _Inputs(nn.Module):
    """Takes the embedding's place. A CUDA graph takes only ids, so these point into a buffer."""

    rows: torch.Tensor

    def __init__(self, rows: torch.Tensor) -> None:
        super().__init__()
        self.register_buffer("rows", rows, persistent=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.rows[ids]


class HeadSource:
    def __init__(self, head: PredictionHead, tables: Tables, has_graphs: bool) -> None:
        device, projection = tables.head.data.device, head.tensor(head.roles["projection"])
        dtype = projection.dtype if device.type == "cpu" else tables.head.dtype
        self.tables, self.vocabulary = tables, text_config(head.config).vocab_size
        self.runtime = runtime = runtime_of(_one_layer(head, device, dtype))
        runtime.graphs = runtime.graphs if has_graphs else None
        if not isinstance(final := runtime.body._modules.get("norm"), FusedNorm):
            raise AccelError("its head's norms are not RMS norms")
        self._norms = [
            final.norm._replace(weight=head.tensor(head.roles[role]).to(final.norm.weight))
            for role in ("embedding_norm", "hidden_norm")
        ]
        self._projection = Weight(projection.to(device, dtype))
        size = (MAX_TOKENS, len(projection))
        self._inputs = _Inputs(torch.zeros(size, dtype=runtime.dtype, device=device))
        runtime.model.set_input_embeddings(self._inputs)

    def __call__(self) -> "HeadDrafter":
        return HeadDrafter(self)

    def states(
        self, cache: Any, counts: Sequence[int], tokens: torch.Tensor, hidden: torch.Tensor
    ) -> torch.Tensor:
        """The last output `[rows, hidden]` of each sequence that has new tokens.

        Args:
            tokens: `[n]`, the sequences' `counts` laid end to end.
            hidden: `[n, hidden]`, the states that the model or the head chose them from.
        """
        parts = (self.tables.embedding.rows(tokens), hidden)
        normed = (
            rms_norm(x.to(self._inputs.rows), n) for x, n in zip(parts, self._norms, strict=True)
        )
        x = linear(torch.cat([*normed], 1), self._projection)
        ends = [*itertools.accumulate(counts)]
        rows = [range(end - count, end) for end, count in zip(ends, counts, strict=True)]
        starts = cache.store.lengths or [0] * len(counts)
        forward = partial(forward_ragged, self.runtime.body, cache, rows, starts, True)
        if max(counts) > MAX_DECODE_TOKENS or len(x) > MAX_TOKENS:
            output = forward(inputs_embeds=x[None], accel_is_prompt=True)
        else:
            with _INPUTS_LOCK:
                self._inputs.rows[: len(x)] = x
                output = forward()
        out: torch.Tensor = output.last_hidden_state[0]
        return out[upload([row[-1] for row in rows if row], out.device)]


class HeadDrafter:
    layer_ids = (FINAL,)

    def __init__(self, source: HeadSource) -> None:
        self._source, self._cache = source, source.runtime.empty_cache()
        self._rows: defaultdict[int, RowState] = defaultdict(RowState)
        self._most_held = min(MOST_HELD, source.runtime.model_spec.context) - DRAFTS
        self._most_read = min(MOST_READ, self._most_held)
        # The rows in the cache, in its order.
        self._order: list[int] = []
        self.prices: Prices | None = None

    def observe(self, row: int, start: int, features: torch.Tensor) -> None:
        if start != (state := self._rows[row]).end:
            state = self._rows[row] = RowState()
        state.end = start + len(features)
        state.add(features, self._most_read)
        if state.borrowed > MAX_BORROWED:
            copy_borrowed(self._rows.values())

    def forget(self, row: int) -> None:
        self._rows.pop(row, None)
        if row in self._order:
            self._select([other for other in self._order if other != row])

    @torch.no_grad()
    def propose(self, requests: Mapping[int, Request]) -> Mapping[int, Proposal]:
        source, rows = self._source, self._rows
        ready = [
            k for k, r in requests.items() if rows[k].pending and rows[k].end == len(r.context) - 1
        ]
        if not ready:
            return {}
        if new := [row for row in ready if row not in self._order]:
            self._select([*self._order, *new])
        batch = {row: requests[row] for row in self._order if row in ready}
        states, lines = self._catch_up(batch), list(batch)

        def step(slot: int, active: Sequence[int], previous: torch.Tensor) -> torch.Tensor:
            nonlocal states, lines
            if slot:
                states = states[upload([lines.index(row) for row in active], states.device)]
                counts, lines = [int(row in active) for row in self._order], list(active)
                states = source.states(self._cache, counts, previous, states)
            return linear(states, source.tables.head).float()

        return draft_in_steps(batch, step, DRAFTS, source.vocabulary, states.device, self.prices)

    def _catch_up(self, batch: Mapping[int, Request]) -> torch.Tensor:
        """Drops the last drafts, and reads what the model has written. Gives `[rows, hidden]`."""
        counts, tokens, features = dict.fromkeys(self._order, 0), list[int](), list[torch.Tensor]()
        for row in batch:
            (state := self._rows[row]).trim(self._most_read)
            if state.stored + state.pending > self._most_held:
                state.stored = 0
        if self._cache.store.lengths:
            self._cache.truncate([self._rows[row].stored for row in self._order])
        for row, request in batch.items():
            counts[row] = self._rows[row].pending
            tokens += request.context[-counts[row] :]
            features += self._rows[row].take()
        hidden = torch.cat(features)[:, 0]
        ids = upload(tokens, hidden.device)
        return self._source.states(self._cache, list(counts.values()), ids, hidden)

    def _select(self, rows: list[int]) -> None:
        select_rows(self._cache, self._order, rows)
        self._order = rows


def _one_layer(head: PredictionHead, device: torch.device, dtype: torch.dtype) -> Any:
    anatomy = anatomy_for(head)
    tensors = {
        f"{anatomy.blocks}.0.{short}": head.tensor(name) for short, name in head.layer.items()
    }
    tensors[f"{anatomy.body}.norm.weight"] = norm = head.tensor(head.roles["final_norm"])
    tensors[f"{anatomy.embedding}.weight"] = norm.new_zeros(MAX_TOKENS, len(norm))
    kind = auto_class(config := head.layer_config(MAX_TOKENS))._model_mapping[type(config)]
    with explained("cannot load its head", RuntimeError, ValueError):
        plain, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    if missing := report["missing_keys"]:
        raise AccelError(f"its head lacks {min(missing).partition('.0.')[2]}")
    if wrong := report["mismatched_keys"]:
        name, found, wanted = min(wrong)
        raise AccelError(f"its head's {name.partition('.0.')[2]} is {[*found]}, not {[*wanted]}")
    placement.place(plain, anatomy, {"": device})
    return adopt(plain, anatomy)
