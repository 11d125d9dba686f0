"""What both hosts need for documents that are read apart."""

from collections.abc import Callable, Sequence

import torch

from accel.errors import AccelError, warn
from accel.probe.anatomy import Anatomy
from accel.probe.configs import fixed_rope_length
from accel.runtime.observed import HostModel
from kvcache.documents.rows import turned

_TOKENS, _SHIFT = 8, 1000
# Rounding in 16 bits through all the layers comes to a few per cent.
_TOLERANCE = 0.2


def check_joinable(anatomy: Anatomy, evicts: bool) -> None:
    """Refuses a model or a setting under which no K and V can be joined."""
    if evicts:
        raise AccelError("joined documents do not go with eviction; set evict to 'none'")
    if anatomy.recurrent:
        raise AccelError("documents cannot be joined in a hybrid: its recurrent states do not add")
    if not anatomy.follows_positions or not any(anatomy.ropes):
        raise _not_movable()


def check_length(anatomy: Anatomy, tokens: int) -> None:
    if tokens > (fixed := fixed_rope_length(anatomy.config) or tokens):
        raise AccelError(
            f"the documents have {tokens} tokens, and this model's RoPE changes past {fixed}"
        )


def check_movable(host: HostModel, fixed_length: int | None = None) -> None:
    """Reads a few tokens at two places. RoPE must account for all that differs."""
    ids, rows = host.probe_ids(None)[:_TOKENS], dict[int, list[torch.Tensor]]()
    last = min(_SHIFT, fixed_length or host.context) - len(ids)

    def recorder(start: int) -> Callable[..., None]:
        def record(layer: int, inputs: Sequence[torch.Tensor]) -> None:
            keys = inputs[1].float()
            back = torch.full((len(keys),), -start, device=keys.device)
            rows.setdefault(layer, []).append(
                turned(keys, host.layers[layer].rope, back).flatten(1)
            )

        return record

    for start in (0, max(0, last)):
        host.observe(ids, recorder(start), start)
    errors = (((b - a).norm(dim=1) / a.norm(dim=1)).median() for a, b in rows.values())
    if any(error > _TOLERANCE for error in errors):
        raise _not_movable()


def warn_untrained(method: str) -> None:
    warn(
        "documents that are read apart lose many answers without adapters; make a bundle with: "
        f"accel compress MODEL -o DIR --documents {method}"
    )


def _not_movable() -> AccelError:
    return AccelError("documents can be moved only in a model whose positions come from RoPE alone")
