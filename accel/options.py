"""Each option's name, meaning and allowed values, for Python, the commands and SGLang alike."""

import math
import os
import re
from dataclasses import asdict, dataclass, fields, replace

from accel.errors import AccelError

EXACT = "exact"
KV4_RL = "kv4-rl"
HADAMARD, OSCAR, BALANCED = TRANSFORMS = ("hadamard", "oscar", "balanced")
LOOKUP, AUTO = "lookup", "auto"
ARCHEAD, PUBLISHED_HEAD, INT4_HEAD = HEADS = ("archead", "archead-published", "int4")
RRQ, WEIGHT_BITS = "rrq", (2, 4, 6, 8)
PREFIX_DRAFTS = {f"{RRQ}{bits}": bits for bits in WEIGHT_BITS[:-1]}
DENSE, PACKED = EMBEDDINGS = ("dense", "packed")
MAX_SHORTLIST = 1024
WINDOW, KEY_NORM = BASELINES = ("window", "key-norm")
SCORERS = ("kvzap", "kvzap-linear", "kvpop", "kvpop-delayed")
KVZAP, LINEAR_KVZAP, KVPOP, DELAYED_KVPOP = SCORERS
FATHOM, NONE = "fathom", "none"
# A scan always attends to the sinks and up to 95 recent tokens.
FEWEST_SCAN_BITS, FEWEST_SCAN_KEYS = 2, 128
DTYPES = ("float32", "bfloat16", "float16")
MAX_WINDOW = 1 << 20

HELP = {
    "kv": "Cache format: exact, int8, int4, int2, a mix such as k4v2, or kv4-rl.",
    "kv_transform": "Basis for packed rows: hadamard (needs no calibration), oscar or balanced.",
    "sinks": "How many first tokens are also kept in 16 bits, and never evicted (default 4; "
    "kv4-rl: 16, in 8 bits).",
    "recent": "How many latest tokens are also kept like the sinks (default 128).",
    "draft": "Decode speculatively, with the same output: lookup (copies from the text so far), "
    "a drafter's folder or hub id, or auto (accel's own drafter, if it has one for the model). "
    "rrq2, rrq4 and rrq6 draft with an RRQ checkpoint's first planes. none turns a bundle's off.",
    "head": "Pack the output head: archead, or for comparison archead-published or int4.",
    "weights": "Pack all weights: rrq, which loads at 2, 4, 6 or 8 bits.",
    "embedding": "A packed head's tied table: dense (it stays, and makes the likeliest logits "
    "exact) or packed (lookups read the head, which saves the table's memory).",
    "weight_bits": "Read RRQ weights at 2, 4, 6 or 8 bits (default 8).",
    "shortlist": "How many of a packed head's largest logits are recomputed from its tied table "
    "(default 32; 0 is none).",
    "evict": "Drop tokens from the cache by a policy: kvzap, kvzap-linear, kvpop or kvpop-delayed "
    "(which compress trains), window or key-norm, or a scorer's folder or hub id. none turns a "
    "bundle's off.",
    "keep": "The share of tokens that eviction keeps, beside sinks and recent (default 0.25).",
    "kv_budget": "In place of keep: the tokens that each head holds after an eviction.",
    "train_tokens": "How much text a scorer is trained on (default 32768).",
    "scan": "fathom attends to the keys that a scan of their bit planes ranks highest. none turns "
    "a bundle's off.",
    "scan_bits": "The bits that the scan reads of each key, with its scales (default 64).",
    "scan_keys": "How many keys each query head attends to (default 512).",
    "scan_from": "The length from which attention scans (default: about where that pays).",
    "scan_dir": "A folder that the scan's store is mapped from, in place of memory.",
    "device": "As in transformers; chosen from the machine by default.",
    "dtype": "float32, bfloat16 or float16. On a CPU it applies to stored weights only.",
    "base": "Where a bundle's base model is, if it has moved.",
    "pool_gb": "The most GB that the cache takes on each device (default: what is free).",
    "learn": "Train the drafter on the traffic while serving, and keep it in this folder. Users' "
    "text is then held in memory for up to an hour.",
    "learn_share": "The share of the cores, or of a GPU's time, that training may take (default "
    "0.25; 0 only collects).",
    "learn_gb": "The most GB of traffic that are held for training (default 2).",
    "learn_device": "Where the trainer runs (default: on the server's device).",
    "data": "Text, JSON Lines, JSON or CSV, or a folder of them.",
}


@dataclass(frozen=True)
class KVOptions:
    """How the cache is stored. None means that the user has not chosen."""

    kv: str | None = None
    kv_transform: str | None = None
    sinks: int | None = None
    recent: int | None = None

    def __post_init__(self) -> None:
        if self.kv is not None and self.kv != EXACT:
            widths(self.kv)
        if self.kv_transform not in (None, *TRANSFORMS):
            raise AccelError(
                f"unknown kv_transform {self.kv_transform!r}; choose from {', '.join(TRANSFORMS)}"
            )
        for name in ("sinks", "recent"):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or not 0 <= value <= MAX_WINDOW):
                raise AccelError(f"{name} must be a whole number up to {MAX_WINDOW}, not {value!r}")

    def resolve(
        self, stored: "KVSettings | None" = None, transform: str = HADAMARD
    ) -> "KVSettings":
        """Fills in what is not chosen from a bundle's settings, or else from the defaults."""
        kv = self.kv or (stored.kv if stored else EXACT)
        if kv == EXACT:
            if self.kv_transform:
                raise AccelError("kv_transform applies to packed caches; choose one with kv")
            return KVSettings()
        stored = None if stored and stored.kv == EXACT else stored
        # KV4-RL is defined by its own windows and by needing no calibration.
        if stored is None or (stored.kv == KV4_RL) != (kv == KV4_RL):
            defaults = KVSettings(kv, stored.kv_transform if stored else transform, 4, 128)
            stored = KVSettings(kv, HADAMARD, 16, 128) if kv == KV4_RL else defaults
        given = {field.name: getattr(self, field.name) for field in fields(KVOptions)}
        return replace(stored, **{k: v for k, v in given.items() if v is not None})


@dataclass(frozen=True)
class KVSettings:
    """`KVOptions` with every choice made."""

    kv: str = EXACT
    kv_transform: str = HADAMARD
    sinks: int = 0
    recent: int = 0

    @property
    def is_calibrated(self) -> bool:
        return self.kv_transform != HADAMARD

    def __str__(self) -> str:
        return EXACT if self.kv == EXACT else f"{self.kv} {self.kv_transform}"


@dataclass(frozen=True)
class EvictOptions:
    """Which tokens leave the cache. None means that the user has not chosen."""

    evict: str | os.PathLike[str] | None = None
    keep: float | None = None
    kv_budget: int | None = None

    def __post_init__(self) -> None:
        keep, budget, names = self.keep, self.kv_budget, (*SCORERS, *BASELINES, NONE)
        if self.evict not in (None, *names) and not _is_place(self.evict):
            raise AccelError(
                f"unknown evict {self.evict!r}; choose from {', '.join(names)}, or a scorer's "
                "folder or hub id"
            )
        is_number = isinstance(keep, int | float) and not isinstance(keep, bool)
        if keep is not None and not (is_number and 0 < keep <= 1):
            raise AccelError(f"keep must be a share above 0 and at most 1, not {keep!r}")
        if budget is not None and (type(budget) is not int or budget < 1):
            raise AccelError(f"kv_budget must be a whole number above 0, not {budget!r}")
        if keep and budget:
            raise AccelError("give keep or kv_budget, not both")

    def resolve(
        self, stored: "EvictSettings | None", sinks: int | None, recent: int | None
    ) -> "EvictSettings | None":
        """Fills in what is not chosen from a bundle's settings, or else from the defaults."""
        name = self.evict or (stored.evict if stored else NONE)
        if name == NONE:
            if self.keep or self.kv_budget:
                raise AccelError("keep and kv_budget apply to eviction; choose a policy with evict")
            return None
        found = replace(stored, evict=str(name)) if stored else EvictSettings(str(name))
        size = {"keep": self.keep and float(self.keep), "kv_budget": self.kv_budget}
        windows = {k: v for k, v in (("sinks", sinks), ("recent", recent)) if v is not None}
        settings = replace(found, **(size if any(size.values()) else {}), **windows)  # type: ignore[arg-type]
        if settings.kv_budget and settings.kv_budget < settings.sinks + settings.recent:
            raise AccelError(
                f"kv_budget={settings.kv_budget} is below the {settings.sinks} sinks and "
                f"{settings.recent} recent tokens that always stay"
            )
        return settings


@dataclass(frozen=True)
class EvictSettings:
    """`EvictOptions` with every choice made. One of `keep` and `kv_budget` is None."""

    evict: str
    keep: float | None = 0.25
    kv_budget: int | None = None
    sinks: int = 4
    recent: int = 128

    def __str__(self) -> str:
        return f"{self.evict} {self.kv_budget or self.keep:g}"


@dataclass(frozen=True)
class ScanOptions:
    """How long sequences choose their keys. None means that the user has not chosen."""

    scan: str | None = None
    scan_bits: int | None = None
    scan_keys: int | None = None
    scan_from: int | None = None
    scan_dir: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if self.scan not in (None, FATHOM, NONE):
            raise AccelError(f"unknown scan {self.scan!r}; choose {FATHOM} or {NONE}")
        least = {"scan_bits": FEWEST_SCAN_BITS, "scan_keys": FEWEST_SCAN_KEYS, "scan_from": 1}
        for name, fewest in least.items():
            if (value := getattr(self, name)) is not None and (
                type(value) is not int or value < fewest
            ):
                raise AccelError(f"{name} must be a whole number from {fewest} on, not {value!r}")

    def resolve(self, stored: "ScanSettings | None") -> "ScanSettings | None":
        """Fills in what is not chosen from a bundle's settings, or else from the defaults."""
        given = {k: v for k, v in vars(self).items() if v is not None and k != "scan"}
        if self.scan == NONE or not (self.scan or stored):
            if given:
                raise AccelError(f"{min(given)} applies to a scan; choose one with scan")
            return None
        if self.scan_dir is not None:
            given["scan_dir"] = os.path.abspath(os.path.expanduser(self.scan_dir))
        settings = replace(stored or ScanSettings(), **given)
        if settings.scan_from and settings.scan_from < settings.scan_keys:
            raise AccelError(f"scan_from must be at least scan_keys, which is {settings.scan_keys}")
        return settings


@dataclass(frozen=True)
class ScanSettings:
    """`ScanOptions` with every choice made. Without `scan_from`, it starts where it pays."""

    scan: str = FATHOM
    scan_bits: int = 64
    scan_keys: int = 512
    scan_from: int | None = None
    scan_dir: str | None = None

    def __str__(self) -> str:
        return f"{self.scan} {self.scan_bits} bits {self.scan_keys} keys"


@dataclass(frozen=True)
class WeightOptions:
    """How a packed checkpoint is read. None means as it says itself."""

    weight_bits: int | None = None
    shortlist: int | None = None

    def __post_init__(self) -> None:
        bits, count = self.weight_bits, self.shortlist
        if bits is not None and (type(bits) is not int or bits not in WEIGHT_BITS):
            raise AccelError(f"weight_bits must be 2, 4, 6 or 8, not {bits!r}")
        if count is not None and (type(count) is not int or not 0 <= count <= MAX_SHORTLIST):
            raise AccelError(
                f"shortlist must be a whole number up to {MAX_SHORTLIST}, not {count!r}"
            )


@dataclass(frozen=True)
class PackOptions:
    """What is packed. `weight_bits` is the width that loads unless another is asked for."""

    head: str | None = None
    weights: str | None = None
    embedding: str | None = None
    weight_bits: int | None = None

    def __post_init__(self) -> None:
        for name, known in (("head", HEADS), ("weights", (RRQ,)), ("embedding", EMBEDDINGS)):
            if (value := getattr(self, name)) not in (None, *known):
                raise AccelError(f"unknown {name} {value!r}; choose from {', '.join(known)}")
        WeightOptions(self.weight_bits)
        if self.embedding and not self.head:
            raise AccelError("embedding applies to a packed head; choose one with head")
        if self.weight_bits and not self.weights:
            raise AccelError("weight_bits applies to packed weights; choose them with weights")

    @property
    def is_calibrated(self) -> bool:
        return self.head in (ARCHEAD, PUBLISHED_HEAD)


@dataclass(frozen=True)
class ServeOptions(KVOptions):
    """What a server can be asked for."""

    draft: str | None = None
    base: str | None = None
    pool_gb: float | None = None
    weight_bits: int | None = None
    shortlist: int | None = None
    evict: str | None = None
    keep: float | None = None
    kv_budget: int | None = None
    scan: str | None = None
    scan_bits: int | None = None
    scan_keys: int | None = None
    scan_from: int | None = None
    scan_dir: str | None = None
    learn: str | None = None
    learn_share: float | None = None
    learn_gb: float | None = None
    learn_device: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        EvictOptions(self.evict, self.keep, self.kv_budget)
        self.scan_options()
        check_draft(self.draft)
        WeightOptions(self.weight_bits, self.shortlist)
        if self.draft in PREFIX_DRAFTS:
            raise AccelError(f"draft={self.draft!r} does not run in a server")
        for name, size in (("pool_gb", self.pool_gb), ("learn_gb", self.learn_gb)):
            if size is not None and (type(size) not in (int, float) or not 0 < size < math.inf):
                raise AccelError(f"{name} must be a number above 0, not {size!r}")
        share = self.learn_share
        if share is not None and (type(share) not in (int, float) or not 0 <= share <= 1):
            raise AccelError(f"learn_share must be a share from 0 to 1, not {share!r}")
        given = [k for k, v in vars(self).items() if k.startswith("learn") and v is not None]
        if given and not self.learn:
            raise AccelError(f"{given[0]} needs a folder to learn in, as in --learn DIR")

    def scan_options(self) -> ScanOptions:
        return ScanOptions(*(getattr(self, field.name) for field in fields(ScanOptions)))

    def as_flags(self) -> list[str]:
        return [f"{flag_of(k)}={value}" for k, value in asdict(self).items() if value is not None]


def flag_of(name: str) -> str:
    """An option's flag in SGLang."""
    return "--accel-" + name.replace("_", "-")


def check_draft(draft: object) -> None:
    if draft not in (None, LOOKUP, AUTO, NONE, *PREFIX_DRAFTS) and not _is_place(draft):
        raise AccelError(
            f"unknown draft {draft!r}; choose {LOOKUP}, {AUTO}, or a drafter's folder or hub id"
        )


def _is_place(name: object) -> bool:
    """Whether it can be a folder or a hub id."""
    is_text = isinstance(name, str) and ("/" in name or os.path.exists(name))
    return is_text or isinstance(name, os.PathLike)


def widths(kv: str) -> tuple[int, int]:
    """The bits of a key and of a value in a packed format."""
    if kv == KV4_RL:
        return 4, 4
    if match := re.fullmatch(r"int([248])|k([248])v([248])", str(kv)):
        return int(match[1] or match[2]), int(match[1] or match[3])
    raise AccelError(
        f"unknown kv format {kv!r}; choose exact, int8, int4, int2, kv4-rl, "
        "or key and value widths of 2, 4 or 8, as in k4v2"
    )
