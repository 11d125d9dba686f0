"""How much an error in each output of each matrix changes the model's predictions.

This is the diagonal of the outputs' Fisher information, from one backward pass for each row of
text. What the backward pass needs waits in a file, so memory does not grow with the layers.
"""

import tempfile
from collections.abc import Callable, Collection
from functools import partial
from io import BufferedRandom
from pathlib import Path
from typing import Any, NamedTuple

import torch

from accel.compression.weights.dense_checkpoint import DenseCheckpoint
from accel.compression.weights.products import by_expert, dense_product
from accel.compression.weights.streamed import Call, StreamedModel
from quant.moments import token_weights

# The logits' gradient is made for so many tokens at a time.
LOGIT_ROWS = 64


class Sensitivity(NamedTuple):
    """Attributes:
    outputs: `[outputs]`, twice the KL that a squared error of 1 there causes.
    inputs: `[inputs]`, their mean squares, with the tokens weighted as in calibration.
    """

    outputs: torch.Tensor
    inputs: torch.Tensor


def spread(text: torch.Tensor, count: int) -> torch.Tensor:
    """At most `count` rows, from all parts of `text` `[rows, tokens]`."""
    return text[:: max(1, len(text) // count)][:count]


def sensitivities(
    source: DenseCheckpoint,
    streamed: StreamedModel,
    names: Collection[str],
    text: torch.Tensor,
    folder: Path,
    progress: Callable[[int, int], None],
) -> dict[str, Sensitivity]:
    """Of each of `names`, none of which is a stack of experts.

    Args:
        text: `[rows, tokens]`.
        folder: where the temporary file goes.
    """
    sums = {name: Sensitivity(*map(torch.zeros, source.shape(name))) for name in names}
    place, generator = (streamed.device, streamed.dtype), torch.Generator(streamed.device)
    generator.manual_seed(0)

    def backward(name: str, experts: dict[int, int] | None, grad: torch.Tensor) -> torch.Tensor:
        if name in sums:
            sums[name].outputs.add_(grad.float().square().sum(0).cpu())
        matrix = source.matrix(name)
        return by_expert(
            source,
            Call(name, grad, experts),
            len(matrix),
            lambda g, rows: g @ matrix[rows.start : rows.stop].to(*place),
        )

    def product(call: Call) -> torch.Tensor:
        dense = dense_product(source, call.name, *place)
        if call.is_lookup:
            # A model may scale its embeddings in place, which a leaf does not allow.
            return dense(call).requires_grad_().clone()
        if call.name in sums:
            x = call.x.detach().float()
            sums[call.name].inputs.add_((x * token_weights(x)).square().sum(0).cpu())
        out: torch.Tensor = _Product.apply(
            call.x, lambda: dense(call), partial(backward, call.name, call.experts)
        )
        return out

    waiting, streamed.product = streamed.product, product
    streamed.model.requires_grad_(False)
    try:
        for done, row in enumerate(text):
            progress(done, len(text))
            with torch.enable_grad(), tempfile.TemporaryFile(dir=folder) as file:
                with torch.autograd.graph.saved_tensors_hooks(partial(_spool, file), _unspool):
                    logits = streamed.logits(row[None])[0]
                logits.backward(_fisher_sample(logits.detach(), generator))
    finally:
        streamed.product = waiting
    progress(len(text), len(text))
    return {name: Sensitivity(*(x / text.numel() for x in own)) for name, own in sums.items()}


class _Product(torch.autograd.Function):
    """A product that keeps neither its input nor its matrix."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, forward: Any, backward: Any) -> Any:
        ctx.transposed = backward
        return forward()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return ctx.transposed(grad), None, None


def _fisher_sample(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """A random gradient `[tokens, vocabulary]` whose covariance is the KL's Hessian in `logits`.

    Random signs have less variance than the usual sampled label, which is mostly the likeliest.
    """
    grad = torch.empty_like(logits)
    shape = (LOGIT_ROWS, logits.shape[1])
    signs = torch.randint(2, shape, generator=generator, device=logits.device) * 2.0 - 1
    for own, out in zip(logits.split(LOGIT_ROWS), grad.split(LOGIT_ROWS), strict=True):
        chances = own.float().softmax(1)
        flips = torch.randint(2, (len(own), 1), generator=generator, device=own.device) * 2 - 1
        noise = chances.sqrt().mul_(signs[: len(own)]).mul_(flips)
        out.copy_(noise.addcmul_(chances, noise.sum(1, keepdim=True), value=-1))
    return grad


def _spool(file: BufferedRandom, x: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Writes a tensor, and returns what reads it back."""
    # The copy keeps the order of the strides, which attention's backward kernels rely on.
    own, start, device = x.detach().to("cpu", copy=True), file.tell(), x.device
    like = own.to("meta")
    file.write(_bytes_of(own))

    def read() -> torch.Tensor:
        file.seek(start)
        file.readinto(_bytes_of(found := torch.empty_like(like, device="cpu")))
        return found.to(device)

    return read


def _unspool(read: Callable[[], torch.Tensor]) -> torch.Tensor:
    return read()


def _bytes_of(x: torch.Tensor) -> Any:
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8).numpy().data
