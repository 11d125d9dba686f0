"""Calibrates and packs each matrix in turn, while the text goes through the model once.

Where the format refits, the text goes through twice in lockstep: through the source, and through
what has been packed so far. A matrix that writes to the residual stream is then moved to make up
for the gap between the two streams.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from accel.compression.weights.dataflow import dataflow_of
from accel.compression.weights.dense_checkpoint import DenseCheckpoint
from accel.compression.weights.factoring import Factoring
from accel.compression.weights.products import dense_product, packed_product
from accel.compression.weights.recipe import Recipe, UnpackableError
from accel.compression.weights.streamed import Call, StreamedModel, current_batch
from accel.compression.weights.workspace import Workspace
from accel.io.packing_config import PackingConfig
from accel.runtime.packed_weights import PackedFiles
from accel.utils.progress import Progress
from quant import moments
from quant.methods import WEIGHT_FORMATS
from quant.moments import Moment

# The tokens of one batch. Enough for full speed in a product, with small temporaries.
BATCH_TOKENS = 2048
# All later tokens attend to the first, so its keys and values count for this share of the text.
FIRST_TOKEN_SHARE = 0.2


class Calibration:
    """`text` is `[rows, tokens]`. What `workspace` already has is only replayed."""

    def __init__(
        self,
        source: DenseCheckpoint,
        recipe: Recipe,
        text: torch.Tensor,
        workspace: Workspace,
        device: torch.device,
        progress: Progress,
        factoring: Factoring | None = None,
    ) -> None:
        self._source, self._recipe, self._workspace = source, recipe, workspace
        self._place, self._progress = (device, compute_dtype(device)), progress
        self._flow = dataflow_of(source.checkpoint.anatomy, set(source.linears))
        self._length = text.shape[1]
        self._batches = text.split(max(1, BATCH_TOKENS // self._length))
        self._packer, self._methods = factoring or recipe, recipe.methods(source)
        self._refits = bool(factoring) or WEIGHT_FORMATS[str(recipe.weights)].refits
        self._streams = 2 if self._refits and self._flow.residuals else 1
        self._residuals: dict[int, torch.Tensor] = {}
        self._visited: set[str] = set()

    def run(self) -> None:
        if self._source.head in self._workspace:
            return
        streamed = StreamedModel(self._source, *self._place)
        for norm in set(self._flow.residuals.values()) if self._streams == 2 else ():
            streamed.model.get_submodule(norm).register_forward_pre_hook(self._keep_residual)
        streamed.in_lockstep(self._batches * self._streams, self._visit)

    def _keep_residual(self, module: Any, arguments: Any) -> None:
        self._residuals[current_batch()] = arguments[0].flatten(0, -2)

    def _visit(
        self, name: str, calls: dict[int, Call]
    ) -> Callable[[int, Call], torch.Tensor] | None:
        source, dense = self._source, dense_product(self._source, name, *self._place)
        if next(iter(calls.values())).is_lookup or name not in self._methods:
            return lambda index, call: dense(call)
        total = len(source.linears) + 1
        self._progress("Calibrating", len(self._visited), total)
        self._visited.add(name)
        if name not in self._workspace:
            self._pack(name, calls)
        if name == source.head:
            self._progress("Calibrating", total, total)
            return None
        packing = PackingConfig(self._workspace.entries, "", self._recipe.max_weight_bits or 8)
        files = PackedFiles([self._workspace.paths[name]], packing)
        packed = packed_product(source, files, name, *self._place)
        return lambda index, call: (packed if self._is_packed(index) else dense)(call)

    def _is_packed(self, batch: int) -> bool:
        """Whether this batch goes through the packed matrices. The packed stream comes first."""
        return self._refits and batch < len(self._batches)

    def _pack(self, name: str, calls: dict[int, Call]) -> None:
        own = {index: call for index, call in calls.items() if index < len(self._batches)} or calls
        moment, tokens = self._moment(name, list(own.values()))
        if not moment.isfinite().all():
            raise UnpackableError(f"the model's activations before {name} are not finite")
        dense = None
        if self._streams == 2 and name in self._flow.residuals:
            correction = moments.correction(moment, self._cross(name, calls) / tokens, tokens)
            dense = correction.add_(self._source.matrix(name).to(correction.device))
        if name in self._flow.feeds_attention:
            firsts = self._mean(call.x[:: self._length] for call in own.values())[0]
            moment.add_(firsts, alpha=FIRST_TOKEN_SHARE)
        names = self._flow.siblings.get(name, (name,))
        self._workspace.add(self._packer.pack(self._source, names, moment, dense))

    def _moment(self, name: str, calls: list[Call]) -> tuple[torch.Tensor, int]:
        """The experts' first stack reads the hidden states, and so has one moment for all."""
        module, _, stack = name.rpartition(".")
        layout = self._source.checkpoint.anatomy.experts.get(module)
        if not layout or stack == next(iter(layout.shapes)):
            return self._mean(call.x for call in calls)
        tokens = [
            dict(zip(counts, call.x.split(list(counts.values())), strict=True))
            for call in calls
            if (counts := call.experts)
        ]
        empty = calls[0].x[:0]
        each = [self._mean(own.get(at, empty) for own in tokens) for at in range(layout.experts)]
        return torch.stack([moment for moment, _ in each]), 0

    def _mean(self, inputs: Iterable[torch.Tensor]) -> tuple[torch.Tensor, int]:
        """The moment of `inputs`, each `[tokens, inputs]`, and the count of their tokens."""
        parts = list(inputs)
        moment = Moment(parts[0].shape[1], self._place[0])
        for x in parts:
            moment.add((x * moments.token_weights(x)).to(self._place[1]))
        return moment.mean(), moment.tokens

    def _cross(self, name: str, calls: dict[int, Call]) -> torch.Tensor:
        """`[inputs, outputs]`, the sum of the packed stream's input times what its output lacks."""
        dense, count = dense_product(self._source, name, *self._place), len(self._batches)
        cross = torch.zeros(self._source.matrix(name).shape[::-1], device=self._place[0])
        for index in range(count):
            x, exact = calls[index].x, calls[index + count].x
            lacking = dense(Call(name, exact - x))
            lacking += self._residuals[index + count] - self._residuals[index]
            cross += x.T @ lacking.mul_(moments.token_weights(x).square())
        return cross


def compute_dtype(device: torch.device) -> torch.dtype:
    """bfloat16, except where it is emulated more slowly than float32 runs."""
    if device.type == "cpu":
        is_fast = torch.cpu._is_avx512_bf16_supported()
    else:
        is_fast = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if is_fast else torch.float32
