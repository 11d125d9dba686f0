"""The sources of drafts that the `draft` option names, and how long a draft may be."""

from collections.abc import Callable
from pathlib import Path

import torch

from accel.config.draft import AUTO, LOOKUP, PREFIX_DRAFTS
from accel.errors import AccelError, warn
from accel.io.checkpoint import Checkpoint
from accel.io.drafter_files import DrafterFiles
from drafters.base import Source
from drafters.block_drafter.drafting import BlockSource
from drafters.sources import SOURCES
from kvcache.eviction.rule import EVICT_EVERY
from quant.weights import Weight

DRAFTER = "drafter"
SHIPPED = Path(__file__).parents[1] / "shipped"


def find_drafter(draft: str | None, target: Checkpoint) -> DrafterFiles | None:
    """The block drafter that the option names, if any, checked against the model."""
    bits = PREFIX_DRAFTS.get(draft or "")
    if bits and bits >= ((target.packing and target.packing.weight_bits) or 0):
        raise AccelError(
            f"draft={draft!r} needs RRQ weights that are read at more than {bits} bits"
        )
    if bits or draft is None or draft in SOURCES:
        return None
    if draft == AUTO:
        shipped = (DrafterFiles.find(path.parent) for path in sorted(SHIPPED.glob("*/config.json")))
        fingerprint = target.fingerprint()
        files = next(
            (found for found in shipped if found.origin["fingerprint"] == fingerprint), None
        )
    else:
        files = DrafterFiles.find(draft)
    if files:
        files.check_fits(target.config)
        files.warn_of_differences(target)
    return files


def sources(draft: str | None, drafter: Source | None = None) -> dict[str, Source]:
    """The sources by name. Lookup is always first, since a long match saves running the others."""
    named = {name: SOURCES[name] for name in (LOOKUP, draft) if name and name in SOURCES}
    return named | ({DRAFTER: drafter} if drafter else {})


def load_drafter(
    files: DrafterFiles,
    embedding: Weight,
    head: Weight,
    target_kv: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> BlockSource:
    """`target_kv` is `Tables.target_kv`, for a drafter that reads the target's keys and values."""
    network, tables = files.load(embedding, head)
    dtype = next(network.parameters()).dtype if head.data.is_cpu else head.dtype
    dtype = torch.float32 if dtype is torch.float64 else dtype
    source = BlockSource(network, tables._replace(target_kv=target_kv), dtype)
    source.warn = warn
    return source


def draft_limit(width: int, room: int, evicting_length: int | None) -> int:
    """The most tokens to draft for one sequence. A block is its latest token and the draft.

    Args:
        width: the longest block.
        room: how many more tokens the answer and the context allow, besides the one that every
            round writes.
        evicting_length: the tokens before the block, if the sequence evicts. A block ends where
            the next eviction is due, so that its tokens see what single steps would.
    """
    if evicting_length is not None:
        width = min(width, EVICT_EVERY - evicting_length % EVICT_EVERY)
    return min(width - 1, max(0, room))
