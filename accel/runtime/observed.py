"""A host's model as calibration sees it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from accel.data import prompts
from accel.errors import AccelError
from accel.probe.configs import text_config
from accel.probe.model_spec import ModelSpec
from drafters.self_drafting.target import Target
from drafters.self_drafting.tide.exits import Exits
from drafters.train.examples import Example
from kvcache.calibration.observed import AttentionInputs, AttentionLayer, Observer
from kvcache.calibration.rope import Rope

# Takes the model's depth, and a tensor of the activations' device and dtype.
MakeExits = Callable[[int, torch.Tensor], Exits | None]


class ExitOutcome(NamedTuple):
    """The share of tokens with the whole model's best token, and the layers that one skips."""

    agreement: float
    skipped_layers: float


class HostModel:
    """An `ObservedModel`. A host gives each layer's scale and RoPE, and `_run`."""

    def __init__(
        self,
        model: Any,
        spec: ModelSpec,
        device: torch.device,
        layers: Sequence[tuple[float, Rope | None]],
    ) -> None:
        self.model, self.context, self.device = model, spec.context, device
        self.layers: Sequence[AttentionLayer] = [
            AttentionLayer(*layer, shape.window, shape.is_latent, shape.input_size)
            for layer, shape in zip(layers, spec.layers, strict=True)
        ]

    @torch.no_grad()
    def observe(self, ids: Sequence[int], observer: Observer, start: int = 0) -> None:
        def checked(layer: int, inputs: AttentionInputs) -> None:
            if not all(x.sum(dtype=torch.float32).isfinite() for x in inputs):
                raise AccelError(f"the model's activations are not finite in layer {layer}")
            observer(layer, inputs)

        tokens = torch.tensor([ids, range(start, start + len(ids))], device=self.device)
        self._run(tokens[0], tokens[1], checked)

    def output_weight(self, layer: int) -> torch.Tensor:
        raise NotImplementedError

    def read(self, ids: Sequence[int], start: int, layer_ids: Sequence[int]) -> Example:
        """The model's likeliest tokens for each position of a text from `start` on."""
        raise NotImplementedError

    def answer(
        self,
        prompts: Sequence[list[int]],
        tokens: int,
        seed: int,
        is_over: Callable[[int], bool],
        layer_ids: Sequence[int],
    ) -> list[Example]:
        """Sampled answers. They end early once `is_over`, which gets the tokens written."""
        raise NotImplementedError

    def target(self, feature: str) -> Target:
        """The model's tables and layers, for a feature that runs them itself."""
        raise NotImplementedError

    def try_exits(self, exits: MakeExits, examples: Sequence[Example]) -> ExitOutcome:
        """Reads the answers as decoding with early exits would."""
        raise NotImplementedError

    def batch_size(self, tokens: int) -> int:
        """How many sequences of this length to `answer` at once."""
        raise NotImplementedError

    def probe_ids(self, tokenizer: Any) -> list[int]:
        return prompts.probe_ids(tokenizer, text_config(self.model.config).vocab_size, self.context)

    def _run(self, ids: torch.Tensor, positions: torch.Tensor, observer: Observer) -> None:
        """One forward with exact attention. Both tensors are `[tokens]`."""
        raise NotImplementedError
