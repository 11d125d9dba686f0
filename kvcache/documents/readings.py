"""What a document is read behind.

A text's first token becomes an attention sink. A document must not bring a sink of its own into
the middle of a prompt (EPIC, Hu et al., arXiv 2410.15332), so a throw-away token takes that role.
"""

from collections.abc import Sequence
from typing import NamedTuple

# As many tokens as EPIC reads again.
OPENING_TOKENS = 16


class Reading(NamedTuple):
    """One pass from position 0. The first `skipped` tokens' K and V are thrown away."""

    ids: list[int]
    skipped: int


def readings_of(ids: Sequence[int], bos: int | None, is_behind_bos: bool) -> list[Reading]:
    """The passes whose kept tokens make up a document, in order.

    Some models read well only behind their `bos`. Without it, the last pass is the plain reading of
    the document, which can also start a prompt.
    """
    opener = ids[0] if bos is None else bos
    if is_behind_bos and ids[0] != bos:
        return [Reading([opener, *ids], 1)]
    return [Reading([opener, *ids[:OPENING_TOKENS]], 1), Reading(list(ids), OPENING_TOKENS)]
