"""The servers that are measured, the most valuable first. The first three decide the targets."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from bench.core.results import Row


class Case(NamedTuple):
    """`flags` is one string.

    Attributes:
        needs_kernels: whether it runs only in a full install of SGLang.
        drafts_wrongly: whether every drafted token is made wrong. Otherwise lookup's are nearly all
            right, since a model with dummy weights repeats itself.
    """

    flags: str
    needs_kernels: bool = False
    drafts_wrongly: bool = False

    @property
    def is_stock(self) -> bool:
        return "--accel-" not in self.flags

    @property
    def has_stock_pool(self) -> bool:
        return self.is_stock or "--accel-kv=exact" in self.flags


_LOOKUP, _FP8 = "--accel-draft=lookup", "--kv-cache-dtype=fp8_e4m3"
_NGRAM = "--speculative-algorithm=NGRAM"
INT4, WRONG = "int4", "int4-wrong-drafts"
BASELINES = ("stock-bf16", "stock-bf16-flashinfer")
CASES = {
    INT4: Case("--accel-kv=int4"),
    BASELINES[0]: Case(""),
    WRONG: Case(f"--accel-kv=int4 {_LOOKUP}", drafts_wrongly=True),
    BASELINES[1]: Case("--attention-backend=flashinfer", needs_kernels=True),
    "stock-fp8": Case(_FP8),
    "int2": Case("--accel-kv=int2"),
    "int4-lookup": Case(f"--accel-kv=int4 {_LOOKUP}"),
    "int2-lookup": Case(f"--accel-kv=int2 {_LOOKUP}"),
    "bf16-lookup": Case(f"--accel-kv=exact {_LOOKUP}"),
    "stock-bf16-ngram": Case(_NGRAM, needs_kernels=True),
    "stock-fp8-ngram": Case(f"{_FP8} {_NGRAM}", needs_kernels=True),
}


def kept_rows(earlier: Iterable[Row], repeated: Collection[str]) -> list[Row]:
    """What a run goes on from. A failed case stays only if others are repeated by name."""
    rows = [row for row in earlier if "case" in row]
    dropped = repeated or {row["case"] for row in rows if not row.get("ok", True)}
    # A run may have ended between a case's rows.
    whole = {row["case"] for row in rows if "ok" in row}
    return [row for row in rows if row["case"] in whole and row["case"] not in dropped]
