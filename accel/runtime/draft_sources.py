"""The sources of drafts that the `draft` option names, and how long a draft may be."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from accel.config.draft import AUTO, LOOKUP, MTP, NGRAM, PREFIX_DRAFTS, TIDE
from accel.errors import AccelError, warn
from accel.io import bundle, drafter_config, hub
from accel.io.checkpoint import MANIFEST, Checkpoint
from accel.io.drafter_files import CONFIG, DrafterFiles
from accel.io.json_files import read_json
from accel.probe.configs import text_config
from drafters.base import Source
from drafters.block_drafter.drafting import BlockSource
from drafters.sources import SOURCES
from drafters.sources.ngram import Ngrams, shared_entries
from kvcache.eviction.rule import EVICT_EVERY
from quant.weights import Weight

DRAFTER = "drafter"
SHIPPED = Path(__file__).parents[1] / "shipped"
# Models of one family differ in a few special tokens.
OTHER_TOKENS_SHARE = 0.01


def _is_name(draft: str) -> bool:
    """Whether the option is one of accel's words, and so no folder or hub id."""
    return draft in (AUTO, MTP, TIDE, *SOURCES, *PREFIX_DRAFTS)


def config_of(draft: str, token: Any = None) -> dict[str, Any]:
    """That of the folder or hub id which the option names, if any. Nothing else is downloaded."""
    # What is wrong with it is reported when it is read as a drafter.
    with suppress(AccelError, OSError):
        if draft and not _is_name(draft):
            return read_json(Checkpoint.find_config(draft, token=token).folder / CONFIG)
    return {}


def names_model(draft: str, token: Any = None) -> bool:
    """Whether the option names a whole model or a bundle."""
    if _is_name(draft):
        return False
    if bundle.is_bundle(draft) or hub.has_file(draft, MANIFEST, token=token):
        return True
    return drafter_config.is_language_model(config_of(draft, token))


def check_tokenizers(small: Checkpoint, target: Checkpoint) -> None:
    """Without a tokenizer, only the vocabularies' sizes can be compared."""
    problem = f"{small.name} cannot draft for {target.name}"
    if small.tokenizer is None or target.tokenizer is None:
        sizes = [text_config(own.config).vocab_size for own in (small, target)]
        if sizes[0] != sizes[1]:
            raise AccelError(f"{problem}: their vocabularies have {sizes[0]} and {sizes[1]} tokens")
        return
    known, wanted = small.tokenizer.get_vocab(), target.tokenizer.get_vocab()
    if (other := len(wanted.items() - known.items())) > OTHER_TOKENS_SHARE * len(wanted):
        raise AccelError(
            f"{problem}: it has another tokenizer, in which {other:,} of the model's "
            f"{len(wanted):,} tokens differ"
        )


def warn_unless_smaller(small: Checkpoint, target: Checkpoint) -> None:
    """A packed copy of the target counts as smaller."""
    sizes = [sum(map(math.prod, own.anatomy.matrices.values())) for own in (small, target)]
    if sizes[0] > sizes[1] or (sizes[0] == sizes[1] and not small.packing):
        warn(f"the draft model {small.name} is no smaller than {target.name}, so it cannot pay")


def find_drafter(draft: str | None, target: Checkpoint, token: Any = None) -> DrafterFiles | None:
    """The block drafter that the option names, if any, checked against the model."""
    bits = PREFIX_DRAFTS.get(draft or "")
    if bits and bits >= ((target.packing and target.packing.weight_bits) or 0):
        raise AccelError(
            f"draft={draft!r} needs RRQ weights that are read at more than {bits} bits"
        )
    if draft is None or (_is_name(draft) and draft != AUTO) or names_model(draft, token):
        return None
    config = config_of(draft, token)
    if drafter_config.is_assistant(config) or drafter_config.is_self_drafter(config):
        return None
    if draft == AUTO:
        shipped = (DrafterFiles.find(path.parent) for path in sorted(SHIPPED.glob("*/config.json")))
        fingerprint = target.fingerprint()
        files = next(
            (found for found in shipped if found.origin["fingerprint"] == fingerprint), None
        )
    else:
        files = DrafterFiles.find(draft, token)
    if files:
        files.check_fits(target.config)
        files.warn_of_differences(target)
    return files


def sources(
    draft: str | None,
    drafter: Source | None = None,
    table: np.ndarray | None = None,
    is_shared: bool = False,
) -> dict[str, Source]:
    """The sources by name, cheapest first, since a long match saves running a drafter.

    If `is_shared`, all that they make learn into the same n-grams.
    """
    named = {LOOKUP: SOURCES[LOOKUP]}
    if draft:
        name = draft if draft in SOURCES else NGRAM
        named[name] = SOURCES[name]
    if NGRAM in named:
        named[NGRAM] = partial(Ngrams, table, shared_entries() if is_shared else None)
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
