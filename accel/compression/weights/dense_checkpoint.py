"""Reads and validates the tensors of the checkpoint that is being packed."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from accel.errors import AccelError, warn
from accel.io.checkpoint import Checkpoint
from accel.io.conversions import ConvertedTensors, meta_model
from accel.io.json_files import read_json
from accel.io.prediction_heads import head_tensors
from accel.io.shards import Shards, check_shape
from accel.io.third_party import is_mxfp4
from accel.probe.anatomy import Anatomy
from quant.weights import TILE_DTYPES

# A gate with fewer outputs than this saves next to nothing.
MIN_OUTPUTS = 16
# The share of a model that may stay dense before that is announced.
MOST_DENSE = 0.25


class DenseCheckpoint:
    """Tensors come from the mapped files. Where transformers renames or joins them, each is
    converted when it is read, and the last few are kept. Callers must not write to any.

    Attributes:
        linears: the names of the layers' matrices. A stack of experts counts as one.
        tables: the tables of tokens besides the `embedding`, such as Gemma 4's for its layers.
    """

    def __init__(self, checkpoint: Checkpoint, packs_layers: bool) -> None:
        self.checkpoint, anatomy = checkpoint, checkpoint.anatomy
        self.body: dict[str, Any] | None = getattr(checkpoint.config, "quantization_config", None)
        self.head, self.embedding = anatomy.head, anatomy.embedding
        if unpacks := packs_layers and is_mxfp4(self.body):
            self.body = None
        if packs_layers and self.body:
            raise AccelError(
                "packed weights do not apply to layers that another tool has quantized; "
                "a packed head does"
            )
        if not {self.head, self.embedding} <= anatomy.matrices.keys():
            raise AccelError(
                "the head cannot be packed: this model computes with its weight itself"
            )
        self._model = model = meta_model(anatomy.config)
        self._prefix = model.base_model_prefix + "."
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self.linears, self.tables = (
            _matrices_to_pack(anatomy, self._modules) if packs_layers else ([], [])
        )
        if packs_layers:
            self._warn_of_dense(model)

        self._shards = Shards(checkpoint.weight_files())
        self._shards.check_finite()
        self.nbytes = self._shards.nbytes
        self._converted: ConvertedTensors | None = None
        # Each tensor that the files lack, with the one that it is tied to.
        self._twins: dict[str, str] = {}
        is_tied = self._modules[self.head].weight is self._modules[self.embedding].weight
        if not self._is_direct(model, is_tied):
            self._convert(model, unpacks)
        for name, meta in () if self.body else model.state_dict().items():
            if self._has(name) or (self._converted and self._is_needed(name)):
                check_shape(name, self._shapes.get(self._key(name)), meta.shape, checkpoint.folder)
        found = [name for name in (self.embedding, self.head) if self._has(f"{name}.weight")]
        self._table = found[0]
        self.is_tied = is_tied and (len(found) == 1 or torch.equal(*map(self._stored, found)))
        if self.matrix(self.head).dtype not in TILE_DTYPES:
            raise AccelError(f"{checkpoint.name}'s head is already quantized")

    def config(self) -> dict[str, Any]:
        """The config.json that goes with the tensors' names."""
        if not self._converted:
            return read_json(self.checkpoint.folder / "config.json")
        fields = json.loads(self._model.config.to_json_string())
        dtype = self.checkpoint.config.dtype or self._stored(self._table).dtype
        kinds = {"architectures": [type(self._model).__name__], "dtype": str(dtype).split(".")[-1]}
        return dict(fields | kinds)

    def shape(self, name: str) -> tuple[int, int]:
        """That of `matrix`, which is not read."""
        if name in self._modules:
            return self.checkpoint.anatomy.matrices[name]
        module, _, stack = name.rpartition(".")
        return self.checkpoint.anatomy.experts[module].stacked(stack)

    def matrix(self, name: str) -> torch.Tensor:
        """`[outputs, inputs]`."""
        if name not in self._modules:
            layout = self.checkpoint.anatomy.experts[name.rpartition(".")[0]]
            return layout.upright(self.tensor(name)).flatten(0, 1)
        is_table = self.is_tied and name in (self.head, self.embedding)
        tensor = self._stored(self._table if is_table else name)
        return tensor.T if isinstance(self._modules[name], Conv1D) else tensor

    def others(self, matrices: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """All tensors but these matrices."""
        parameters = {*map(self._parameter_of, matrices)}
        if self._converted:
            names = (name for name in (*self._shapes, *self._twins) if name not in parameters)
            # The model has no place for its prediction heads, so they keep their names.
            heads = self._shards.views(head_tensors(self._shards.shapes, self.checkpoint.config))
            return itertools.chain(((name, self.tensor(name)) for name in names), heads)
        taken = {*map(self._key, parameters)}
        return self._shards.views(name for name in self._shapes if name not in taken)

    def _is_direct(self, model: Any, is_tied: bool) -> bool:
        """Whether the files hold what is packed under the model's own names."""
        vocabulary = [f"{name}.weight" for name in (self.head, self.embedding)]
        # Untying the head unties every other tensor too, so each must then be stored.
        others = [*map(self._parameter_of, self.linears + self.tables)]
        # Calibration runs the model on these tensors, so it needs all the others by name too.
        if self.linears:
            is_idle = self.checkpoint.anatomy.is_idle
            others += [x for x in model.state_dict().keys() - vocabulary if not is_idle(x)]
        others += model.all_tied_weights_keys.keys() - vocabulary
        found = [self._key(name) in self._shards.shapes for name in vocabulary + others]
        # Some families' stacks have the model's names, but are transposed.
        stacks = [name for name in self.linears if name not in self._modules]
        found += [self._shapes.get(self._key(x)) == model.get_parameter(x).shape for x in stacks]
        return (any(found[:2]) if is_tied else all(found[:2])) and all(found[2:])

    def _convert(self, model: Any, is_mxfp4: bool) -> None:
        if self.body:
            raise AccelError("the head cannot be packed: this quantized checkpoint has other names")
        self._converted = ConvertedTensors(self._shards, model, is_mxfp4)
        pairs = model.all_tied_weights_keys.items()
        # The files may hold any one of the tensors that are tied together.
        stored = {pair[1]: name for pair in pairs for name in pair if name in self._shapes}
        for name, source in (*pairs, *((source, source) for source in stored)):
            if name not in self._shapes and source in stored:
                self._twins[name] = stored[source]

    def _is_needed(self, name: str) -> bool:
        ignored = self._model._keys_to_ignore_on_load_missing or ()
        is_optional = any(re.search(pattern, name) for pattern in ignored)
        is_table = name in (f"{self.head}.weight", f"{self.embedding}.weight")
        return is_table or not (is_optional or self.checkpoint.anatomy.is_idle(name))

    def _warn_of_dense(self, model: Any) -> None:
        is_idle = self.checkpoint.anatomy.is_idle
        sizes = {name: x.numel() for name, x in model.named_parameters() if not is_idle(name)}
        packed = {
            *map(self._parameter_of, (*self.linears, *self.tables, self.head, self.embedding))
        }
        left = {name: size for name, size in sizes.items() if name not in packed}
        if sum(left.values()) > max(1 << 20, MOST_DENSE * sum(sizes.values())):
            largest = max(left, key=left.__getitem__)
            warn(f"weights such as {largest} stay dense, since the model computes with them itself")

    def _parameter_of(self, matrix: str) -> str:
        return f"{matrix}.weight" if matrix in self._modules else matrix

    @property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return (self._converted or self._shards).shapes

    def _key(self, name: str) -> str:
        """A tensor's name where it is read. GPT-2's files lack the base model's prefix."""
        if self._converted:
            return self._twins.get(name, name)
        return short if (short := name.removeprefix(self._prefix)) in self._shapes else name

    def _has(self, name: str) -> bool:
        return self._key(name) in self._shapes

    def tensor(self, name: str) -> torch.Tensor:
        """A parameter or a stored buffer, by its name in the model."""
        key = self._key(name)
        return self._converted[key] if self._converted else self._shards.view(key)

    def _stored(self, module: str) -> torch.Tensor:
        return self.tensor(f"{module}.weight")


def _matrices_to_pack(anatomy: Anatomy, modules: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Routers stay dense, since their errors pick other experts. So do tables of positions."""
    routers = {(name.rpartition(".")[0], x.experts) for name, x in anatomy.experts.items()}
    linears, tables = [], []
    for name, (outputs, _) in anatomy.matrices.items():
        if name in (anatomy.head, anatomy.embedding):
            continue
        if isinstance(modules[name], nn.Embedding):
            tables += [name] * (outputs == anatomy.matrices[anatomy.embedding][0])
        elif outputs >= MIN_OUTPUTS and (name.rpartition(".")[0], outputs) not in routers:
            linears.append(name)
    stacks = [f"{name}.{stack}" for name, x in anatomy.experts.items() for stack in x.shapes]
    return linears + stacks, tables
