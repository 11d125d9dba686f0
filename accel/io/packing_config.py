"""The `quantization_config` of a packed checkpoint."""

import math
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from accel.config.schema import validate
from accel.config.weights import WeightOptions, WeightSettings
from accel.errors import AccelError, warn
from accel.io.json_files import reporting_damage
from quant.grids import GROUP
from quant.methods import HEAD_FORMATS, INTEGER, WEIGHT_FORMATS, stored_format
from quant.methods.base import WeightFormat

METHOD, FORMAT_VERSION = "accel", 2
HEAD = "lm_head"
DENSE, TIED = "dense", "tied"
# A right factor is stored under the name of the first matrix that has it, with this ending.
RIGHT = "_right"
SHORTLIST = 32
# A KL in nats that raises the perplexity by about two thirds.
RUINOUS_KL = 0.5
# 8-bit activations are used if they add less than this share of the weights' own KL.
ACTIVATION_SHARE = 0.1


@dataclass(frozen=True)
class MatrixConfig:
    """One stored matrix: a module's, or a factor of it.

    Attributes:
        method: the storage format. "tied" means that it shares the head's matrix.
        unit, centre: the grid of a format with one-byte scales.
        exact: for a packed head, the embedding module that holds the same table more precisely.
        bits: an integer format's width, or the one at which a nested format is always read.
        rotated: whether the codes multiply a rotated input.
        right: if this is a left factor, whose `inputs` are the rank, the right factor's entry.
    """

    method: str
    outputs: int
    inputs: int
    group: int = GROUP
    unit: float | None = None
    centre: float | None = None
    exact: str | None = None
    bits: int | None = None
    rotated: bool | None = None
    right: str | None = None

    def __post_init__(self) -> None:
        kind = stored_format(self.method)
        if self.group != kind.group if kind else self.method not in (DENSE, TIED):
            raise ValueError(f"{self.method!r} in groups of {self.group} may need a newer accel")
        if not all(type(size) is int and size > 0 for size in (self.outputs, self.inputs)):
            raise ValueError("a matrix has no valid shape")
        numbers = [self.unit, self.centre] if self.method in HEAD_FORMATS else []
        numbers += [self.unit] * bool(kind and kind.bits)
        if not all(isinstance(n, int | float) and 0 < n < math.inf for n in numbers):
            raise ValueError("a matrix has no valid unit and centre")
        if self.method != INTEGER:
            validate(WeightOptions, {"weight_bits": self.bits})
        elif type(self.bits) is not int or self.name not in WEIGHT_FORMATS:
            raise ValueError(f"integers of {self.bits!r} bits may need a newer accel")
        if self.rotated and not (kind and kind.can_rotate):
            raise ValueError(f"{self.method!r} has no rotated form")

    @property
    def format(self) -> WeightFormat | None:
        """None for a dense or tied table."""
        return kind() if (kind := stored_format(self.method)) else None

    @property
    def name(self) -> str:
        """The format's name in the options."""
        return f"int{self.bits}" if self.method == INTEGER else self.method

    @property
    def is_layer_format(self) -> bool:
        return self.method not in (*HEAD_FORMATS, DENSE, TIED)

    @property
    def is_nested(self) -> bool:
        """Whether `weight_bits` chooses its width."""
        return bool(self.format and self.format.widths and not self.bits)


@dataclass(frozen=True)
class PackingConfig:
    """`weight_bits` and `shortlist` are None where they do not apply.

    Attributes:
        fingerprint: the source checkpoint's fingerprint.
        kl: a probe's KL at each `weight_bits`, or under "all" if there is no choice.
        activation_kl: likewise, the KL that 8-bit activations add.
        activation_bits: the user's choice, which is never stored.
        max_weight_bits: the widest that is stored, if it is not the format's widest.
        body: the `quantization_config` of layers with third-party quantization.
        head: the output head's module, if it is not `lm_head`.
    """

    modules: dict[str, MatrixConfig]
    fingerprint: str
    weight_bits: int | None = None
    shortlist: int | None = None
    kl: dict[str, float] = field(default_factory=dict)
    body: dict[str, Any] | None = None
    head: str | None = None
    max_weight_bits: int | None = None
    activation_kl: dict[str, float] = field(default_factory=dict)
    activation_bits: int | None = None

    @classmethod
    def read(cls, stored: dict[str, Any]) -> "PackingConfig":
        fields = {k: v for k, v in stored.items() if k not in ("quant_method", "format_version")}
        if (version := stored.get("format_version")) not in range(1, FORMAT_VERSION + 1):
            raise AccelError(
                f"the quantization_config has format version {version!r}, and this accel reads "
                f"up to {FORMAT_VERSION}; upgrade accel-llm"
            )
        with reporting_damage("the quantization_config"):
            modules = {name: MatrixConfig(**entry) for name, entry in fields.pop("modules").items()}
            packing = cls(modules, **fields)
            packing._check()
        return packing

    def _check(self) -> None:
        validate(WeightOptions, {"weight_bits": self.max_weight_bits})
        validate(WeightOptions, {name: getattr(self, name) for name in vars(WeightSettings())})
        head = self.modules[self.head_name]
        is_sound = (
            head.method != TIED
            and (head.method != DENSE or self.right_factors)
            and all(map(self._fits_right, self.modules))
            and (not head.exact or self.modules[head.exact].method not in (TIED, *HEAD_FORMATS))
            and (not head.exact or self.shortlist is not None)
            and (self.weight_bits or not any(entry.is_nested for entry in self.modules.values()))
            and all(isinstance(kl, int | float) for kl in (self.kl | self.activation_kl).values())
            and isinstance(self.body, dict | None)
        )
        if not is_sound:
            raise ValueError("its fields do not fit together")

    def _fits_right(self, name: str) -> bool:
        left = self.modules[name]
        if left.right is None:
            return True
        right = self.modules[left.right]
        is_plain = not {left.method, right.method} & {TIED, *HEAD_FORMATS}
        return (
            is_plain and not right.right and right.outputs == left.inputs and name != self.head_name
        )

    def as_config(self) -> dict[str, Any]:
        fields = asdict(self, dict_factory=lambda pairs: {k: v for k, v in pairs if v is not None})
        return {"quant_method": METHOD, "format_version": FORMAT_VERSION, **fields}

    def resolved(self, chosen: WeightSettings) -> "PackingConfig":
        return replace(self, **{k: v for k, v in asdict(chosen).items() if v is not None})

    def warn_if_ruined(self, settings: list[str]) -> None:
        """`settings` are keys of `kl`."""
        for setting in settings:
            if not (kl := self.kl.get(setting, 0)) < RUINOUS_KL:
                whole = f"weights={self.weights!r}" if self.weights else "the packed head"
                subject = whole if setting == "all" else f"weight_bits={setting}"
                if self.right_factors:
                    subject = "low_rank" + f" with {subject}" * bool(self.weights)
                warn(f"{subject} ruins this model: its KL on a short probe is {kl:.2f} nats")

    @property
    def head_name(self) -> str:
        return self.head or HEAD

    @property
    def setting(self) -> str:
        return str(self.weight_bits or "all")

    @property
    def weights(self) -> str | None:
        """The format of most of the layers' weights, if they are quantized."""
        head, counts = self.modules[self.head_name], Counter[str]()
        for entry in self.modules.values():
            if entry.is_layer_format:
                # The tables are as large as the head, and count only if nothing else does.
                is_table = (entry.outputs, entry.inputs) == (head.outputs, head.inputs)
                counts[entry.name] += 1 if is_table else entry.outputs * entry.inputs
        return max(counts, key=counts.__getitem__, default=None)

    @property
    def right_factors(self) -> set[str]:
        """The entries that are no module of the model."""
        return {entry.right for entry in self.modules.values() if entry.right}

    @property
    def has_layers(self) -> bool:
        """Whether the layers' matrices are among the `modules`: quantized, factored or both."""
        return bool(self.weights or self.right_factors)

    def shape(self, name: str) -> tuple[int, int]:
        """A module's outputs and inputs."""
        entry = self.modules[name]
        return entry.outputs, self.modules[entry.right or name].inputs

    def factor_counts(self) -> dict[str, float] | None:
        """A summary for `inspect`, if it is low-rank."""
        if not (rights := self.right_factors):
            return None
        ranks = [entry.inputs for entry in self.modules.values() if entry.right]
        dropped = sum(
            math.prod(self.shape(name)) * (name not in rights) - entry.outputs * entry.inputs
            for name, entry in self.modules.items()
        )
        return {
            "matrices": len(ranks),
            "least_rank": min(ranks),
            "most_rank": max(ranks),
            "parameters_saved": dropped,
        }

    @property
    def widths(self) -> tuple[int, ...]:
        """The values that `weight_bits` may have."""
        known = WEIGHT_FORMATS[self.weights].widths if self.weights else ()
        return tuple(bits for bits in known if bits <= (self.max_weight_bits or bits))

    @property
    def chosen_activation_bits(self) -> int:
        added = self.activation_kl.get(self.setting, math.inf)
        is_small = added < ACTIVATION_SHARE * self.kl.get(self.setting, 0)
        return self.activation_bits or (8 if is_small else 16)

    def __str__(self) -> str:
        head = self.modules[self.head_name].method
        parts = [f"{self.weights}{self.weight_bits or ''}"] * bool(self.weights)
        parts += ["low-rank"] * bool(self.right_factors)
        if head in HEAD_FORMATS:
            is_tied = any(entry.method == TIED for entry in self.modules.values())
            parts.append(head + " shortlist" * bool(self.shortlist) + " lookups" * is_tied)
        return " ".join(parts)


def is_packed(config: Any) -> bool:
    """Whether a `quantization_config` is accel's."""
    return isinstance(config, dict) and config.get("quant_method") == METHOD


def check_options(packing: PackingConfig | None, chosen: WeightSettings, name: str) -> None:
    if chosen.weight_bits and not (packing and packing.weight_bits):
        raise AccelError(f"weight_bits applies to RRQ weights, and {name} has none")
    if packing and chosen.weight_bits and chosen.weight_bits not in packing.widths:
        raise AccelError(f"weight_bits can be at most {packing.widths[-1]}: {name} stores no more")
    if chosen.activation_bits and not (packing and any(x.format for x in packing.modules.values())):
        raise AccelError(f"activation_bits applies to packed weights, and {name} has none")
    if chosen.shortlist and (packing is None or packing.shortlist is None):
        raise AccelError(
            f"shortlist needs a packed head beside its tied table, and {name} has none"
        )
