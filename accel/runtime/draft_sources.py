"""Turns the `draft` option into sources of drafts, for any host."""

from collections.abc import Callable
from pathlib import Path

import torch

from accel import options
from accel.errors import AccelError
from accel.io.checkpoint import Checkpoint
from accel.io.drafter_files import DrafterFiles
from drafters.base import Source
from drafters.block_drafter.drafting import BlockSource
from drafters.lookup import Lookup
from quant.weights import Weight

DRAFTER = "drafter"
SHIPPED = Path(__file__).parents[1] / "shipped"


def find_drafter(draft: str | Path | None, target: Checkpoint) -> DrafterFiles | None:
    """The drafter that the option names, checked against the target. Lookup needs none."""
    bits = options.PREFIX_DRAFTS.get(draft) if isinstance(draft, str) else None
    if bits and bits >= ((target.packing and target.packing.weight_bits) or 0):
        raise AccelError(
            f"draft={draft!r} needs RRQ weights that are read at more than {bits} bits"
        )
    if bits or draft in (None, options.LOOKUP, options.NONE):
        return None
    if draft == options.AUTO:
        shipped = (DrafterFiles.find(path.parent) for path in sorted(SHIPPED.glob("*/config.json")))
        fingerprint = target.fingerprint()
        files = next((own for own in shipped if own.origin["fingerprint"] == fingerprint), None)
    else:
        files = DrafterFiles.find(str(draft))
    if files:
        files.check_fits(target.config)
        files.warn_of_differences(target)
    return files


def sources(
    files: DrafterFiles | None,
    embedding: Weight,
    head: Weight,
    *,
    cached: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> dict[str, Source]:
    """Lookup comes first, since a long match saves asking the drafter.

    `cached` is that of `Tables`, for a drafter that reads the target's keys and values.
    """
    if files is None:
        return {options.LOOKUP: Lookup}
    network, tables = files.load(embedding, head)
    dtype = next(network.parameters()).dtype if head.data.is_cpu else head.dtype
    dtype = torch.float32 if dtype is torch.float64 else dtype
    source = BlockSource(network, tables._replace(cached=cached), dtype)
    return {options.LOOKUP: Lookup, DRAFTER: source}
