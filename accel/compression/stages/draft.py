"""The source of drafts that a bundle names, and the table that `draft="ngram"` reads."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field

from accel.compression.stage import Part, Report, Stage
from accel.config.draft import AUTO, NGRAM, TIDE
from accel.config.schema import NONE, Choice, Options
from accel.errors import AccelError, explained
from drafters.sources import SOURCES

if TYPE_CHECKING:
    import numpy as np
    import torch

    from accel.compression.job import Job
    from accel.io.bundle import Bundle
    from accel.io.checkpoint import Checkpoint

MINUTES = 8.0
# By default a table counts this many tokens for each entry of the vocabulary, if there is time.
TOKENS_PER_ENTRY, MIN_TOKENS, MAX_TOKENS = 4, 4096, 4_000_000


class StageOptions(Options, total=False):
    """Speculative decoding."""

    draft: Annotated[str | None, Choice([NGRAM, NONE])]
    """Store a table of what the model says after a few tokens, and draft from it."""
    draft_minutes: Annotated[float | None, Field(gt=0)]
    """The longest time that the table's text takes (default 8)."""
    draft_tokens: Annotated[int | None, Field(ge=1, le=MAX_TOKENS)]
    """The most tokens of that text (default: four times the vocabulary's size)."""


def is_storable(draft: str | None) -> bool:
    """A bundle must not choose what is downloaded, or read from elsewhere on the disk."""
    return draft in (AUTO, TIDE) or draft in SOURCES


@dataclass(frozen=True, eq=False)
class DraftPart(Part):
    """`text` describes what the `table` was counted on."""

    name = "draft"

    draft: str
    table: np.ndarray | None = None
    text: dict[str, Any] | None = None

    @classmethod
    def read(cls, entry: dict[str, Any], bundle: Bundle) -> Self:
        from drafters.ngram import table

        if not is_storable(draft := entry["settings"]["draft"]):
            raise ValueError(f"the draft {draft!r} may need a newer accel")
        if "sha256" not in entry:
            return cls(draft)
        stored = bundle.tensors(cls.file(), entry["sha256"])["ngrams"]
        return cls(draft, table.entries_in(stored), entry.get("text"))

    @classmethod
    def find(cls, draft: str, bundle: Bundle | None, checkpoint: Checkpoint) -> Self:
        """The part to run a model with. Any `draft` gets the bundle's table."""
        from accel.probe.configs import text_config
        from drafters.ngram import table

        if not bundle or not (stored := cls.of(bundle)) or stored.table is None:
            return cls(draft)
        with explained(f"the bundle {bundle.folder} is damaged", ValueError):
            table.check_tokens(stored.table, text_config(checkpoint.config).vocab_size)
        return replace(stored, draft=draft)

    def entry(self) -> dict[str, Any]:
        return {"settings": {"draft": self.draft}} | ({"text": self.text} if self.text else {})

    def tensors(self) -> dict[str, torch.Tensor]:
        from drafters.ngram import table

        return {} if self.table is None else {"ngrams": table.as_tensor(self.table)}

    @classmethod
    def describe(cls, bundle: Bundle) -> dict[str, Any]:
        if not (part := cls.of(bundle)) or part.table is None:
            return {"draft": part and part.draft, "ngrams": None}
        sizes = {"entries": len(part.table), "bytes": part.table.nbytes}
        return {"draft": part.draft, "ngrams": sizes | {"text": part.text}}

    @staticmethod
    def report(described: dict[str, Any]) -> Report:
        from accel.utils.units import size

        if described["draft"]:
            yield "Draft", described["draft"]
        if ngrams := described["ngrams"]:
            yield "N-gram table", f"{ngrams['entries']:,} contexts, {size(ngrams['bytes'])}"
        if ngrams and isinstance(text := ngrams["text"], dict):
            given, source = text.get("data_tokens"), text.get("source")
            origin = f", {given} of them from {source}" if given else " that the model wrote"
            yield "Table's text", f"{text.get('tokens')} tokens{origin}"


class DraftStage(Stage):
    part, label, uses_data = DraftPart, NGRAM, True

    def __init__(self, options: StageOptions) -> None:
        self._minutes, self._tokens = options.get("draft_minutes"), options.get("draft_tokens")
        given = options.keys() & {"draft_minutes", "draft_tokens"}
        if given and not self.is_asked(options):
            raise AccelError(f"{min(given)} applies to draft='ngram'")

    @staticmethod
    def is_asked(options: StageOptions) -> bool:
        return options.get("draft", NONE) != NONE

    def run(self, job: Job) -> DraftPart:
        import numpy as np

        from accel.compression.examples import examples_for
        from accel.probe.configs import text_config
        from drafters.ngram import table

        vocabulary = text_config(job.checkpoint.config).vocab_size
        most = self._tokens or max(MIN_TOKENS, TOKENS_PER_ENTRY * vocabulary)
        found = examples_for(job, most, 60 * (self._minutes or MINUTES), "Counting n-grams")
        examples, are_given = zip(*found, strict=True)
        rows = (table.rows_of(x.tokens, x.teacher_ids, x.teacher_logits) for x in examples)
        contexts, cells = (np.concatenate(own)[:most] for own in zip(*rows, strict=True))
        given = sum(len(x.teacher_ids) for x in itertools.compress(examples, are_given))
        text = job.manifest_entry([example.tokens.tolist() for example in examples])
        text |= {"tokens": len(cells), "data_tokens": min(given, most)}
        return DraftPart(NGRAM, table.build(contexts, cells), text)
