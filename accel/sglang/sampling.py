"""SGLang's sampling settings for the slots of a verify pass, where it has them by request."""

from dataclasses import replace
from typing import Any

import torch

_PER_REQUEST = ("temperatures", "top_ps", "top_ks", "min_ps", "sampling_seeds")


def for_slots(sampling: Any, owners: torch.Tensor) -> Any:
    """`owners` `[slots]` is each slot's request."""
    given = {name: getattr(sampling, name) for name in _PER_REQUEST}
    return replace(sampling, **{name: x[owners] for name, x in given.items() if x is not None})
