"""Where speculative decoding gets its drafts."""

from typing import Annotated

from pydantic import Field

from accel.config.schema import NONE, Choice, Location, Options
from accel.config.weights import WEIGHT_BITS
from drafters.sources import SOURCES

LOOKUP, NGRAM, AUTO, MTP, TIDE = "lookup", "ngram", "auto", "mtp", "tide"
REQUEST, SHARED = "request", "shared"
# The model drafts for itself, with its RRQ weights read at this many bits.
PREFIX_DRAFTS = {f"rrq{bits}": bits for bits in WEIGHT_BITS[:-1]}


class DraftOptions(Options, total=False):
    """Speculative decoding."""

    draft: Annotated[
        Location | None,
        Choice(
            SOURCES,
            [AUTO, MTP, TIDE],
            PREFIX_DRAFTS,
            [NONE],
            location="a drafter's or a smaller model",
        ),
    ]
    """The source of drafts, which leave the output unchanged. lookup copies from the text so far,
    ngram also drafts new text, mtp adds the checkpoint's prediction head, auto adds that or
    accel's own drafter if there is one, tide is early exits, and rrqN is the model at N bits."""
    unverified_blocks: Annotated[float | None, Field(ge=0)]
    """With an sbd drafter, greedy decoding takes its blocks unverified, which changes the output.
    The value bounds the entropy that one pass reveals, in nats: try 0.1."""
    draft_memory: Annotated[str | None, Choice([REQUEST, SHARED])]
    """Whether n-grams that one request has taught are kept for all others, whose timing can then
    give its text away (default: request in a server, shared otherwise)."""
