"""Drafts from Gemma 4's assistant. It has no K and V of its own, and reads the model's pages."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from transformers import AttentionInterface

from accel.errors import AccelError
from accel.io.checkpoint import Checkpoint
from accel.io.drafter_config import FULL, SLIDING
from accel.probe.configs import text_config
from accel.probe.skeleton import use_attention
from drafters.base import FINAL, Prices, Proposal, Request
from drafters.block_drafter.rows import LastStates
from drafters.dflash.shape import Tables
from drafters.self_drafting.target import OpenPages, Pages, no_pages
from drafters.sources.steps import draft_in_steps
from quant.transfers import upload

DRAFTS = 6
NAME = "accel_assistant"

# The pages of the running step, and the layer that each kind of attention reads.
_reading: ContextVar[tuple[Pages, Mapping[str, int]]] = ContextVar("reading")


def shared_layers(assistant: Checkpoint, target: Checkpoint) -> dict[str, int]:
    """The model's last stored layer of each kind. Refuses an assistant that does not fit them."""
    own, theirs = text_config(assistant.config), text_config(target.config)
    problem = f"the assistant {assistant.name} does not fit {target.name}"
    for field, ours, wanted in (
        ("model_type", own.model_type, theirs.model_type),
        ("backbone_hidden_size", assistant.config.backbone_hidden_size, theirs.hidden_size),
        ("vocab_size", own.vocab_size, theirs.vocab_size),
    ):
        if ours != wanted:
            raise AccelError(f"{problem}: its {field} is {ours}, where {wanted} is needed")
    specs = target.model_spec.layers
    found = {SLIDING if spec.window else FULL: index for index, spec in enumerate(specs)}
    for index, kind in enumerate(own.layer_types):
        spec, dim = specs[found.get(kind, 0)], own.per_layer_config[index].head_dim
        if kind not in found or spec.head_dim != dim or own.num_attention_heads % spec.kv_heads:
            raise AccelError(f"{problem}: the model has no K and V for its layer {index}")
    return found


class AssistantSource:
    def __init__(self, assistant: Checkpoint, layers: Mapping[str, int], tables: Tables) -> None:
        self.device = device = tables.head.data.device
        self._dtype = torch.float32 if device.type == "cpu" else tables.head.dtype
        self._model = assistant.load_stock(self._dtype).to(device).requires_grad_(False)
        use_attention(self._model, NAME)
        self._layers, self._embedding = layers, tables.embedding
        self.vocabulary = text_config(assistant.config).vocab_size

    def __call__(self) -> "AssistantDrafter":
        return AssistantDrafter(self)

    def step(
        self, pages: Pages, positions: torch.Tensor, tokens: torch.Tensor, hidden: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Logits `[n, vocabulary]` and the next `hidden` `[n, hidden]`. The others are `[n]`."""
        model = self._model
        embedded = self._embedding.rows(tokens).to(self._dtype) * hidden.shape[1] ** 0.5
        x = model.pre_projection(torch.cat((embedded, hidden.to(embedded)), 1))[:, None]
        token = _reading.set((pages, self._layers))
        try:
            states = model.model(
                inputs_embeds=x,
                attention_mask=dict.fromkeys((FULL, SLIDING)),
                position_ids=positions[:, None],
                shared_kv_states=dict.fromkeys((FULL, SLIDING), (x, x)),
                use_cache=False,
            ).last_hidden_state
        finally:
            _reading.reset(token)
        clustered = model.masked_embedding
        logits = clustered(states, model.lm_head.weight) if clustered else model.lm_head(states)
        return logits[:, 0].float(), model.post_projection(states)[:, 0]


class AssistantDrafter(LastStates):
    def __init__(self, source: AssistantSource) -> None:
        super().__init__((FINAL,))
        self._source = source
        self.open_pages: OpenPages = no_pages
        self.prices: Prices | None = None

    @torch.no_grad()
    def propose(self, requests: Mapping[int, Request]) -> Mapping[int, Proposal]:
        source, batch = self._source, self.ready(requests)
        if not batch or not (pages := self.open_pages(rows := list(batch), None)):
            return {}
        latest = [request.context[-1] for request in batch.values()]
        anchors, positions = upload([latest, pages.positions], source.device)
        hidden = self.stacked(rows)[:, 0]

        def step(slot: int, active: Sequence[int], previous: torch.Tensor) -> torch.Tensor:
            # Every token of a draft stands at the anchor's position.
            at = upload([rows.index(row) for row in active], source.device)
            part = pages.part([0] * len(rows), [int(row in active) for row in rows])
            logits, states = source.step(
                part, positions[at], previous if slot else anchors, hidden[at]
            )
            hidden[at] = states.to(hidden)
            return logits

        return draft_in_steps(batch, step, DRAFTS, source.vocabulary, source.device, self.prices)


def _attention(
    module: Any, query: torch.Tensor, *unused: Any, scaling: float, **more: Any
) -> tuple[torch.Tensor, None]:
    """Takes `[n, query_heads, 1, dim]`, and gives `[n, 1, query_heads, dim]`."""
    pages, layers = _reading.get()
    return pages.attend(layers[module.layer_type], query[:, :, 0].contiguous(), scaling)[0][
        :, None
    ], None


AttentionInterface.register(NAME, _attention)
