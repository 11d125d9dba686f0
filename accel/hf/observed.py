"""A loaded transformers model, as calibration and a scorer's training see it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from accel.hf import answers
from accel.hf.attention import watch_inputs
from accel.hf.cache import CACHE_KEYWORD, PagedCache
from accel.hf.latent import expansion_of
from accel.hf.own_layers import layers_of
from accel.hf.runtime import runtime_of, tables_of
from accel.probe.attention import Use
from accel.runtime import kv_specs
from accel.runtime.observed import ExitOutcome, HostModel, MakeExits
from drafters.dflash.shape import Tables
from drafters.self_drafting.target import Target
from drafters.train.examples import Example
from kvcache.calibration.observed import AttentionInputs, Observer
from kvcache.store import KVStore


class ObservedTransformer(HostModel):
    def __init__(self, model: Any) -> None:
        self._runtime = runtime_of(model)
        anatomy = self._runtime.anatomy
        scales = [use.scale for use in anatomy.uses if use.is_first]
        super().__init__(
            model, anatomy.spec, model.device, list(zip(scales, anatomy.ropes, strict=True))
        )

    def output_weight(self, layer: int) -> torch.Tensor:
        spec, uses = self._runtime.specs[layer], self._runtime.anatomy.uses
        parts = [self._heads_of(use).float().cpu() for use in uses if use.layer == layer]
        parts = [
            F.pad(x, (0, spec.value_dim - x.shape[2])).unflatten(1, (spec.heads, -1)) for x in parts
        ]
        return torch.cat(parts, 2).flatten(1)

    def read(self, ids: Sequence[int], start: int, layer_ids: Sequence[int]) -> Example:
        return answers.read(self.model, ids, start, layer_ids)

    def answer(
        self,
        prompts: Sequence[list[int]],
        tokens: int,
        seed: int,
        is_over: Callable[[int], bool],
        layer_ids: Sequence[int],
    ) -> list[Example]:
        draws = [torch.Generator().manual_seed(seed)] * len(prompts)
        return answers.answer(self.model, prompts, layer_ids, tokens, draws, is_over=is_over)

    def target(self, feature: str) -> Target:
        return Target(Tables(*tables_of(self.model)), layers_of(self.model, feature))

    @torch.no_grad()
    def try_exits(self, exits: MakeExits, examples: Sequence[Example]) -> ExitOutcome:
        runtime, same = self._runtime, []
        runtime.exits = tried = exits(runtime.depth, runtime.like)
        assert tried
        try:
            for example in examples:
                cache = {CACHE_KEYWORD: runtime.empty_cache()}
                ids = example.tokens[None, :-1].to(self.device)
                runtime.body(ids[:, : example.prompt_length], accel_is_prompt=True, **cache)
                parts = ids[:, example.prompt_length :].split(answers.READ_TOKENS, 1)
                best = torch.cat([self.model(x, **cache).logits[0].argmax(1) for x in parts])
                same.append(best.cpu() == example.teacher_ids[1:, 0])
        finally:
            runtime.exits = None
        are_same = torch.cat(same)
        return ExitOutcome(float(are_same.float().mean()), tried.left_out / len(are_same))

    def batch_size(self, tokens: int) -> int:
        return answers.batch_size(self.model, tokens)

    def _heads_of(self, use: Use) -> torch.Tensor:
        """`[rows, query_heads, value_dim]`. Without a projection, all channels count alike."""
        spec = self._runtime.model_spec.layers[use.layer]
        module = use.output and self._runtime.module(use.output)
        if not module or not hasattr(module, "matrix"):
            return torch.eye(spec.value_dim)[:, None].expand(-1, spec.query_heads, -1)
        heads: torch.Tensor = module.matrix.dense().unflatten(1, (spec.query_heads, -1))
        if not use.expansion:
            return heads
        # A triangular factor gives a head's output the same length with far fewer rows.
        factors = torch.linalg.qr(heads.transpose(0, 1).float(), "r").R
        values = expansion_of(self._runtime, use, module.like).values
        return (factors @ values.float().mT).transpose(0, 1)

    def _run(self, ids: torch.Tensor, positions: torch.Tensor, observer: Observer) -> None:
        runtime, chunks = self._runtime, dict[int, list[AttentionInputs]]()

        def when_whole(layer: int, inputs: AttentionInputs) -> None:
            """A chunked window makes the text go through in several passes."""
            chunks.setdefault(layer, []).append(inputs)
            if sum(len(chunk.keys) for chunk in chunks[layer]) == len(ids):
                parts = zip(*chunks.pop(layer), strict=True)
                observer(
                    layer,
                    inputs
                    if len(inputs.keys) == len(ids)
                    else AttentionInputs(*map(torch.cat, parts)),
                )

        watch_inputs(runtime)
        cache = PagedCache(KVStore(kv_specs.exact_specs(runtime.model_spec), runtime.devices))
        inputs = {CACHE_KEYWORD: runtime.with_states(cache), "accel_observer": when_whole}
        runtime.body(input_ids=ids[None], position_ids=positions[None], **inputs)
