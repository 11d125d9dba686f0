"""Which matrices of a packed checkpoint stay packed in an export, and in which scheme."""

import copy
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from accel.config.export import SGLANG, TRANSFORMERS
from accel.errors import AccelError
from accel.io.checkpoint import Checkpoint
from accel.io.compressed_weights import MARLIN_SIDE, NVFP4, Scheme, fits_marlin, scheme_of
from accel.io.conversions import meta_model, reverted
from accel.io.packing_config import TIED, PackingConfig
from accel.probe.configs import text_config
from quant.methods import INTEGER

# The layers that SGLang and vLLM make of several, which must then have one scheme and one unit.
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
# In a quantized model, transformers replaces this stack by a module for each expert.
_LLAMA4 = "Llama4TextExperts"


def check_exportable(checkpoint: Checkpoint) -> PackingConfig:
    """Needs only the config."""
    name, again = checkpoint.name, "compress the base model"
    if not checkpoint.packing and getattr(checkpoint.config, "quantization_config", None):
        raise AccelError(f"{name} is quantized in a format that other engines read already")
    if not (packing := checkpoint.packing) or not packing.has_layers:
        raise AccelError(f"{name} has no packed layers to export; {again} with weights='int4'")
    if packing.right_factors:
        raise AccelError(
            f"{name} has low-rank weights, which compressed-tensors cannot hold; {again} without "
            "low_rank"
        )
    if any(entry.rotated for entry in packing.modules.values()):
        raise AccelError(
            f"{name} has rotated weights, which other engines cannot run; {again} with "
            "weight_rotation='none'"
        )
    if any(
        x.is_layer_format and x.method not in (INTEGER, NVFP4) for x in packing.modules.values()
    ):
        raise AccelError(
            f"{name} has {packing.weights} weights, whose offsets are no whole zero points, so an "
            f"export would round them twice; {again} with weights='int4'"
        )
    return packing


def fused_name(name: str) -> str:
    """The layer of SGLang or vLLM that holds a module."""
    parent, dot, own = name.rpartition(".")
    return parent + dot + next((fused for fused, parts in FUSED.items() if own in parts), own)


class Plan:
    """Matrices go by their names in the model. Those without a scheme are written dense.

    Attributes:
        model: the export's, on the meta device.
        linears: each layer's matrix, with its module's name in the files if it is only renamed.
        stacks: the stacks of experts.
        units: for NVFP4, the unit that a matrix shares with its siblings.
        notes: what the user must be told.
    """

    def __init__(self, checkpoint: Checkpoint, engines: Sequence[str]) -> None:
        self.packing, self.anatomy = check_exportable(checkpoint), checkpoint.anatomy
        self.engines, entries = engines, self.packing.modules
        stated = checkpoint.config.dtype or text_config(checkpoint.config).dtype
        self.dtype: torch.dtype = stated or checkpoint.lossless_dtype()
        self.model, self.is_tied = self._model()
        self.modules: dict[str, Any] = dict(self.model.named_modules(remove_duplicate=False))
        self.stacks = [name for name in entries if name not in self.modules]
        self.linears = self._renamed(
            [
                name
                for name in entries
                if name in self.modules
                and name != self.anatomy.head
                and not isinstance(self.modules[name], nn.Embedding)
            ]
        )
        self.schemes: dict[str, Scheme] = {}
        self.units: dict[str, float] = {}
        self.notes: list[str] = []
        self._dense: dict[str, list[str]] = defaultdict(list)
        siblings = defaultdict(list)
        for name in self.linears:
            siblings[fused_name(name)].append(name)
        for names in siblings.values():
            self._share(names, self._obstacle_to_linears(names))
        if self.stacks:
            self._share(self.stacks, self._obstacle_to_experts())
        self._take_notes()

    @property
    def counts(self) -> Counter[str]:
        """The layers' matrices in each scheme, or in the dtype."""
        names = (*self.linears, *self.stacks)
        return Counter(str(self.schemes.get(name, self.dtype)).split(".")[-1] for name in names)

    @property
    def needs_bfloat16(self) -> bool:
        """Transformers expands NVFP4 to bfloat16, whatever the dtype of the other layers."""
        has_floats = any(scheme.is_float for scheme in self.schemes.values())
        return has_floats and TRANSFORMERS in self.engines and self.dtype is not torch.bfloat16

    def experts_of(self, stack: str) -> dict[str, torch.Tensor]:
        """The linear layers that the files make of a stack, each with its rows `[outputs]`.

        It is empty if the family's files keep the stack whole.
        """
        module, _, key = stack.rpartition(".")
        layout = self.anatomy.experts[module]
        rows = torch.arange(layout.stacked(key)[0]).view(layout.experts, -1)
        if self.has_expert_modules(stack):
            names = FUSED.get(key, (key,))
            return {
                f"{self._file_name(module)}.{expert}.{name}": part
                for expert, own in enumerate(rows)
                for name, part in zip(names, own.chunk(len(names)), strict=True)
            }
        # Transformers splits a stack of row numbers. A second column shows that rows stay rows.
        numbers = layout.upright(torch.stack((rows, ~rows), 2))
        parts = reverted(self.model, {stack: numbers})
        if not all(
            name.endswith(".weight") and x.shape[1:] == (2,) and torch.equal(x[:, 0], ~x[:, 1])
            for name, x in parts.items()
        ):
            return {}
        return {name.removesuffix(".weight"): x[:, 0] for name, x in parts.items()}

    def has_expert_modules(self, stack: str) -> bool:
        return type(self.modules[stack.rpartition(".")[0]]).__name__ == _LLAMA4

    def _file_name(self, module: str) -> str:
        [name] = reverted(self.model, {f"{module}.down_proj": torch.empty(1, 1, 1)})
        return name.rpartition(".")[0]

    def _model(self) -> tuple[Any, bool]:
        """Tied as the source was, unless that would tie more than the two tables."""
        anatomy, entries = self.anatomy, self.packing.modules
        if entries[anatomy.head].exact or any(x.method == TIED for x in entries.values()):
            config = copy.deepcopy(anatomy.config)
            config.tie_word_embeddings = text_config(config).tie_word_embeddings = True
            tied = (model := meta_model(config)).all_tied_weights_keys
            if dict(tied) == {f"{anatomy.head}.weight": f"{anatomy.embedding}.weight"}:
                return model, True
        return meta_model(anatomy.config), False

    def _renamed(self, names: list[str]) -> dict[str, str | None]:
        weights = {f"{name}.weight": self.modules[name].weight.detach() for name in names}
        found = {id(x): key for key, x in reverted(self.model, weights).items()}
        keys = (found.get(id(x), "") for x in weights.values())
        return {
            name: key.removesuffix(".weight") if key.endswith(".weight") else None
            for name, key in zip(names, keys, strict=True)
        }

    def _obstacle_to_linears(self, names: list[str]) -> str | None:
        entries = [self.packing.modules[name] for name in names]
        if not all(isinstance(self.modules[name], nn.Linear) for name in names):
            return "transformers quantizes no Conv1D"
        if not all(self.linears[name] for name in names):
            return "transformers joins or splits them as it loads them"
        parent = names[0].rpartition(".")[0]
        parts = FUSED.get(fused_name(names[0]).rpartition(".")[2], ())
        if any(
            x in self.modules and x not in self.linears for x in (f"{parent}.{p}" for p in parts)
        ):
            return "servers fuse them with a dense one"
        if obstacle := self._obstacle_to_scheme(names):
            return obstacle
        # SGLang pads the outputs of integers, but not their inputs.
        outputs = -(-sum(entry.outputs for entry in entries) // MARLIN_SIDE) * MARLIN_SIDE
        is_refused = entries[0].method == INTEGER and not fits_marlin(outputs, entries[0].inputs)
        if is_refused and SGLANG in self.engines:
            return (
                "SGLang's Marlin kernel does not take their shapes; engine='vllm' or "
                "'transformers' keeps them packed"
            )
        return None

    def _obstacle_to_experts(self) -> str | None:
        if not all(map(self.experts_of, self.stacks)):
            return "transformers reads this family's experts only as dense stacks"
        if obstacle := self._obstacle_to_scheme(self.stacks):
            return obstacle
        is_float = self.packing.modules[self.stacks[0]].method == NVFP4
        if (
            is_float
            and TRANSFORMERS in self.engines
            and not self.has_expert_modules(self.stacks[0])
        ):
            reason = "transformers drops the global scale of NVFP4 experts"
            if len(self.engines) == 1:
                return reason
            raise AccelError(
                f"{reason}, so no export suits every engine; choose one with engine, or compress "
                "the base model with weights='int4'"
            )
        return None

    def _obstacle_to_scheme(self, names: list[str]) -> str | None:
        entries = [self.packing.modules[name] for name in names]
        if not all(map(scheme_of, entries)):
            return f"their inputs are no whole groups of {entries[0].group}"
        if len({entry.method for entry in entries}) > 1:
            return "servers fuse them, and they mix integers and NVFP4"
        return None

    def _share(self, names: list[str], obstacle: str | None) -> None:
        """Gives these matrices one scheme, the widest of theirs."""
        if obstacle:
            self._dense[obstacle] += names
            return
        entries = [self.packing.modules[name] for name in names]
        scheme = max(filter(None, map(scheme_of, entries)))
        self.schemes |= dict.fromkeys(names, scheme)
        # A stack holds both halves of each fused layer, under one unit.
        if scheme.is_float and names is not self.stacks:
            self.units |= dict.fromkeys(names, max(entry.unit or 0 for entry in entries))

    def _take_notes(self) -> None:
        entries = self.packing.modules
        for obstacle, names in self._dense.items():
            # Up to 4 bits, a code times its scale has 8 significant bits.
            is_exact = self.dtype.itemsize > 2 or all((entries[x].bits or 0) <= 4 for x in names)
            values = "with the same values" if is_exact else f"rounded to {self.dtype}"
            self.notes.append(f"{_some(names)} written dense, {values}: {obstacle}")
        if wider := [x for x, scheme in self.schemes.items() if scheme != scheme_of(entries[x])]:
            self.notes.append(f"{_some(wider)} widened to 8 bits, to share a scheme with others")
        if self.needs_bfloat16:
            self.notes.append("the export runs in bfloat16, as transformers needs for NVFP4")
        if self.is_tied and entries[self.anatomy.head].exact:
            self.notes.append("the packed head is left out, since its tied table is the better one")
        if not self.stacks or self.engines == (TRANSFORMERS,):
            return
        if self.stacks[0] not in self.schemes:
            if self.keeps_dense_stacks and self.experts_of(self.stacks[0]):
                self.notes.append(
                    "only transformers reads these experts; for a server, give engine"
                )
        elif SGLANG in self.engines and not all(
            fits_marlin(*shape)
            for layout in self.anatomy.experts.values()
            for shape in layout.shapes.values()
        ):
            self.notes.append("SGLang's Marlin kernel does not take the shapes of these experts")

    @property
    def keeps_dense_stacks(self) -> bool:
        """In a quantized checkpoint, transformers takes any single expert for a packed one."""
        is_quantized = bool(self.schemes) and TRANSFORMERS in self.engines
        return is_quantized and not self.has_expert_modules(self.stacks[0])


def _some(names: list[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more matrices are" if names[1:] else f"{names[0]} is"
