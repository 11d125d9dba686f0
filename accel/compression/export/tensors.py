"""An export's tensors, under the names that its family's checkpoints have."""

import re
from collections import defaultdict
from collections.abc import Iterator

import torch
from transformers.pytorch_utils import Conv1D

from accel.compression.export.plan import Plan
from accel.errors import AccelError
from accel.io.checkpoint import Checkpoint
from accel.io.compressed_weights import converted, rounded_groups
from accel.io.conversions import reverted
from accel.io.shards import Shards
from accel.runtime.packed_weights import PackedFiles
from accel.utils.progress import Progress
from quant.kernels.operand import slabs

Tensors = Iterator[tuple[str, torch.Tensor]]
# A name up to its layer's number.
_LAYER = re.compile(r".*?\.\d+\.|.*")


class Exporter:
    """Iterates over the tensors, with one matrix in memory, or the dense ones of one layer.

    Attributes:
        dense_modules: the names in the files of the modules whose matrix has been written dense.
        rounded: the number of groups so far whose scale had to be rounded.
    """

    def __init__(self, checkpoint: Checkpoint, plan: Plan, progress: Progress) -> None:
        self._plan, self._progress, paths = plan, progress, checkpoint.weight_files()
        self._shards, self._files = Shards(paths), PackedFiles(paths, plan.packing)
        self._known = plan.model.state_dict().keys()
        self.dense_modules: list[str] = []
        self.rounded = 0
        self._check_whole()

    def _check_whole(self) -> None:
        """Other engines would fill a missing tensor with noise."""
        plan = self._plan
        optional = plan.model._keys_to_ignore_on_load_missing or ()
        for name, meta in plan.model.state_dict().items():
            is_packed = name in plan.stacks or self._files.owns(name)
            is_optional = plan.anatomy.is_idle(name) or any(re.search(x, name) for x in optional)
            # GPT-2's files lack the base model's prefix.
            short = name.removeprefix(f"{plan.model.base_model_prefix}.")
            if not is_packed and not is_optional:
                self._shards.require(short if short in self._files else name, meta.shape)

    def __iter__(self) -> Tensors:
        plan, layers = self._plan, defaultdict(list)
        matrices = [
            x for x in plan.packing.modules if not (plan.is_tied and x == plan.anatomy.head)
        ]
        for name in (*matrices, *(x for x in self._shards.shapes if not self._files.owns(x))):
            layers[_LAYER.findall(name)[0]].append(name)
        for done, names in enumerate(layers.values()):
            self._progress("Exporting", done, len(layers))
            for name in names:
                if name in plan.schemes:
                    yield from self._packed(name)
                elif name in plan.stacks:
                    yield from self._dense_experts(name)
            rest = [name for name in names if name not in plan.schemes and name not in plan.stacks]
            for name, tensor in self._dense_tensors(rest):
                if tensor.ndim == 2 and name.endswith(".weight"):
                    self.dense_modules.append(name.removesuffix(".weight"))
                yield name, tensor
        self._progress("Exporting", len(layers), len(layers))

    def _packed(self, name: str) -> Tensors:
        plan, entry = self._plan, self._plan.packing.modules[name]
        codes = self._stored(f"{name}.weight", entry.outputs, entry.inputs * (entry.bits or 0) // 8)
        scales = self._stored(f"{name}.weight_scales", entry.outputs, entry.inputs // entry.group)
        layers = plan.experts_of(name) if name in plan.stacks else {plan.linears[name]: slice(None)}
        for layer, rows in layers.items():
            form = (plan.dtype, plan.schemes[name], plan.units.get(name))
            tensors = converted(entry, codes[rows], scales[rows], *form)
            if not tensors["weight_scale"].float().isfinite().all():
                raise AccelError(f"the scales of {name} in {self._shards.folder} are not finite")
            self.rounded += rounded_groups(entry, scales[rows], tensors)
            yield from ((f"{layer}.{suffix}", tensor) for suffix, tensor in tensors.items())

    def _stored(self, key: str, *shape: int) -> torch.Tensor:
        self._shards.require(key, shape)
        if (tensor := self._shards.view(key)).dtype is not torch.uint8:
            raise AccelError(f"{key} in {self._shards.folder} is {tensor.dtype}, not torch.uint8")
        return tensor

    def _dense_experts(self, stack: str) -> Tensors:
        plan, matrix = self._plan, self._decoded(stack)
        layout = plan.anatomy.experts[stack.rpartition(".")[0]]
        whole = {stack: layout.upright(matrix.unflatten(0, (layout.experts, -1)))}
        experts = plan.experts_of(stack)
        if not experts or not plan.schemes:
            yield from reverted(plan.model, whole).items()
        elif plan.keeps_dense_stacks:
            yield from whole.items()
        else:
            yield from ((f"{layer}.weight", matrix[rows]) for layer, rows in experts.items())

    def _dense_tensors(self, names: list[str]) -> Tensors:
        """Those of one layer, together, since the files may join some."""
        plan, tensors = self._plan, {}
        for name in names:
            if name in plan.packing.modules:
                is_transposed = isinstance(plan.modules[name], Conv1D)
                matrix = self._decoded(name)
                tensors[f"{name}.weight"] = matrix.T if is_transposed else matrix
            elif name in self._known:
                tensors[name] = self._shards.finite(name)
            else:
                # It still has its name in the source's files.
                yield name, self._shards.finite(name)
        yield from reverted(plan.model, tensors).items() if tensors else ()

    def _decoded(self, name: str) -> torch.Tensor:
        """`[outputs, inputs]`, in the model's dtype."""
        entry = self._plan.packing.modules[name]
        matrix = torch.empty(entry.outputs, entry.inputs, dtype=self._plan.dtype)
        for rows in slabs(*matrix.shape):
            own = range(rows.start, rows.stop)
            weight = self._files.weight(name, torch.device("cpu"), torch.float32, own)
            matrix[rows] = weight.rows(torch.arange(len(own)))
        return matrix
