"""What the teacher predicts, in a form small enough to keep, and a student's KL to it.

A prediction is the chances of the likeliest tokens and of all others together. The KL between two
such predictions is a little below that between the whole distributions.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from accel.compression.weights.dense_checkpoint import DenseCheckpoint
from accel.compression.weights.products import dense_product
from accel.compression.weights.streamed import Call, StreamedModel

LIKELIEST = 128
TOKEN_BYTES = 6 * LIKELIEST + 10
# The tokens that meet a matrix together. Only so many tokens' logits exist at a time.
BATCH_TOKENS = 1024
# The logits that are held as float32 at a time.
CPU_LOGITS, GPU_LOGITS = 1 << 20, 1 << 26
_LEAST_CHANCE = 1e-30


class Targets(NamedTuple):
    """Attributes:
    ids: `[rows, length]`, the text.
    likeliest: int32 `[rows, length, k]`, the likeliest next tokens.
    log_chances: float16 `[rows, length, k + 1]`, of those and of the rest.
    """

    ids: torch.Tensor
    likeliest: torch.Tensor
    log_chances: torch.Tensor

    def rows(self, rows: slice) -> "Targets":
        return Targets(*(x[rows] for x in self))

    @staticmethod
    def joined(parts: Sequence["Targets"]) -> "Targets":
        return Targets(*map(torch.cat, zip(*parts, strict=True)))


def predict(
    teacher: StreamedModel, source: DenseCheckpoint, ids: torch.Tensor, check: Callable[[], None]
) -> Targets:
    """Reads each matrix once for all of `ids` `[rows, length]`. `check` may raise to end that."""
    batches, found = ids.split(max(1, BATCH_TOKENS // ids.shape[1])), {}

    def visit(name: str, calls: dict[int, Call]) -> Callable[[int, Call], torch.Tensor]:
        check()
        product = dense_product(source, name, teacher.device, teacher.dtype)
        return lambda index, call: product(call)

    def finish(index: int, logits: torch.Tensor) -> None:
        flat, tops, chances = logits.flatten(0, 1), [], []
        for part in _parts(flat):
            whole = flat[part].softmax(1, dtype=torch.float32)
            tops.append(whole.topk(min(LIKELIEST, whole.shape[1] - 1), sorted=False).indices)
            chances.append(_lumped(whole, tops[-1]))
        parts = torch.cat(tops).int(), torch.cat(chances).log().half()
        found[index] = Targets(
            batches[index], *(x.unflatten(0, logits.shape[:2]).cpu() for x in parts)
        )

    teacher.in_lockstep(batches, visit, finish)
    return Targets.joined([found[index] for index in range(len(batches))])


@torch.no_grad()
def summed_kl(logits: torch.Tensor, targets: Targets, weight: float | None = None) -> torch.Tensor:
    """`[]`, the sum of KL(teacher ‖ student) over `logits` `[rows, length, vocabulary]`.

    With a `weight`, the gradient of that sum times the weight is also sent back through the model.
    Autograd would keep several float32 copies of all the logits to find it.
    """
    flat, total = logits.flatten(0, 1), logits.new_zeros((), dtype=torch.float32)
    likeliest, log_chances = (x.flatten(0, 1).to(logits.device) for x in targets[1:])
    gradient = None if weight is None else torch.empty_like(flat)
    for part in _parts(flat):
        whole, top = flat[part].softmax(1, dtype=torch.float32), likeliest[part].long()
        wanted, actual = log_chances[part].softmax(1, dtype=torch.float32), _lumped(whole, top)
        total += torch.xlogy(wanted, wanted / actual).sum()
        if gradient is not None and weight is not None:
            excess = weight * (actual - wanted)
            # The other tokens share the rest's excess in proportion to their chances.
            whole.mul_(excess[:, -1:] / actual[:, -1:])
            gradient[part] = whole.scatter_(1, top, excess[:, :-1])
    if gradient is not None:
        torch.autograd.backward(logits, gradient.view(logits.shape))
    return total


def _lumped(chances: torch.Tensor, top: torch.Tensor) -> torch.Tensor:
    """`[n, k + 1]`. It zeroes the `top` `[n, k]` of `chances` `[n, vocabulary]`."""
    own = chances.gather(1, top)
    rest = chances.scatter_(1, top, 0).sum(1, keepdim=True)
    return torch.cat((own, rest), 1).clamp_(min=_LEAST_CHANCE)


def _parts(logits: torch.Tensor) -> Iterator[slice]:
    size = max(1, (CPU_LOGITS if logits.is_cpu else GPU_LOGITS) // logits.shape[1])
    return (slice(first, first + size) for first in range(0, len(logits), size))
