"""A packed checkpoint as a model that can be trained, and that always computes as it is stored."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from accel.compression.weights.dense_checkpoint import DenseCheckpoint
from accel.compression.weights.streamed import Call, StreamedModel
from accel.io.checkpoint import Checkpoint
from accel.io.packing_config import RIGHT, PackingConfig
from accel.io.shards import Shards
from accel.runtime.packed_weights import PackedFiles
from quant import kernels, trainable, transforms
from quant.grids import ROTATION_BLOCK
from quant.head import Head
from quant.methods.scaled import ROTATION, Scaled
from quant.trainable import Factors, FrozenMatrix, TrainableMatrix
from quant.weights import Weight


class Student:
    """Trains the layers' matrices, their rotations, and the model's vectors, such as its norms.

    The tables and the head stay as they are.

    Attributes:
        token_values: how many inputs and outputs the last forward pass had in its products, for
            each token.
    """

    def __init__(
        self,
        source: DenseCheckpoint,
        folder: Path,
        packing: PackingConfig,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._source, self._packing, self.device, self.dtype = source, packing, device, dtype
        paths = Checkpoint("", folder).weight_files()
        self._shards, self._streamed = Shards(paths), StreamedModel(source, device, dtype)
        self._streamed.product = self._product
        self._width: int | None = None
        self._thin: dict[str, torch.Tensor] = {}
        self.token_values, self._tokens = 0.0, 1

        files = PackedFiles(paths, replace(packing, activation_bits=16))
        tables = {source.head, source.embedding, *source.tables}
        self._tables = {
            name: files.weight(name, device, dtype)
            if name in packing.modules
            else Weight(source.matrix(name).to(device, dtype))
            for name in tables
        }
        self._frozen = {name: FrozenMatrix(x.rows, x.outputs) for name, x in self._tables.items()}
        for name in set(source.linears) - packing.modules.keys():
            dense = source.matrix(name).to(device)
            self._frozen[name] = FrozenMatrix(dense.__getitem__, len(dense))
        self.matrices = {name: self._matrix(name) for name in packing.modules if name not in tables}
        self._rotations = self._read_rotations()
        signs = transforms.hadamard(ROTATION_BLOCK).sign()
        self._hadamard = signs.to(device, dtype)
        self._vectors = self._read_vectors()

    def _matrix(self, name: str) -> TrainableMatrix:
        entry = self._packing.modules[name]
        keys = (key.rpartition(".") for key in self._shards.shapes)
        tensors = {part: self._shards.view(f"{name}.{part}") for at, _, part in keys if at == name}
        if (kind := entry.format) is None:
            return trainable.DenseMatrix(tensors["weight"], self.device)
        if isinstance(kind, Scaled):
            grid = kind.grid(entry.unit, entry.bits or 0)
            return trainable.scaled_matrix(grid, tensors, entry.inputs, self.device)
        return trainable.NestedMatrix(entry.group, tensors, entry.inputs, self.device)

    def _read_rotations(self) -> dict[str, Factors]:
        """Equal rotations stay equal, since the kernels rotate an input once for all siblings."""
        found: dict[bytes, Factors] = {}
        names = (name for name in self.matrices if self._packing.modules[name].rotated)
        return {
            name: found.setdefault(x.numpy().tobytes(), Factors(x.to(self.device)))
            for name in names
            for x in [self._shards.view(f"{name}.{ROTATION}")]
        }

    def _read_vectors(self) -> dict[str, Factors]:
        """By their names in the model. A module that is used twice has one under both names."""
        found: dict[int, Factors] = {}
        return {
            name: found.setdefault(id(x), Factors(self._shards.view(key).to(self.device)))
            for name, x in self._streamed.model.named_parameters(remove_duplicate=False)
            if x.ndim == 1 and x.is_floating_point() and not x.is_meta
            if (key := self._key(name)) in self._shards.shapes
        }

    def _key(self, name: str) -> str:
        """GPT-2's files lack the base model's prefix."""
        short = name.removeprefix(f"{self._streamed.model.base_model_prefix}.")
        return name if name in self._shards.shapes else short

    def train_weights(self) -> None:
        """Trains the codes too, from now on."""
        for matrix in self.matrices.values():
            matrix.train_weights()

    def recompute_layers(self) -> None:
        """Keeps only each layer's input for the backward pass, which then takes a third longer."""
        for layer in self._streamed.model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                vars(layer)["forward"] = partial(checkpoint, layer.forward, use_reentrant=False)

    def parameters(self) -> dict[str, dict[str, torch.Tensor]]:
        """By their kind, and then by a name that is unique among all."""
        found: dict[str, dict[str, torch.Tensor]] = {}
        for kind, own in (("vector", self._vectors), ("rotation", self._rotations)):
            names = {id(factors): name for name, factors in own.items()}
            found[kind] = {f"{name}.{kind}": own[name].gain for name in names.values()}
        for name, matrix in self.matrices.items():
            kind = "dense" if isinstance(matrix, trainable.DenseMatrix) else "latent"
            latent = {} if matrix.latent is None else {kind: matrix.latent}
            for kind, tensor in (matrix.gains | latent).items():
                found.setdefault(kind, {})[f"{name}.{kind}"] = tensor
        return found

    def state(self) -> dict[str, torch.Tensor]:
        """The parameters on the CPU, for `restore`."""
        return {k: x.detach().cpu() for own in self.parameters().values() for k, x in own.items()}

    @torch.no_grad()
    def restore(self, state: Mapping[str, torch.Tensor]) -> None:
        for own in self.parameters().values():
            for name, x in own.items():
                x.copy_(state[name])
        for matrix in self.matrices.values():
            matrix.round()

    def stored(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors that training changes, on the CPU and by their names in the checkpoint."""
        for name, matrix in self.matrices.items():
            yield from ((f"{name}.{part}", x) for part, x in matrix.stored().items())
        yield from ((f"{k}.{ROTATION}", x.stored().cpu()) for k, x in self._rotations.items())
        yield from ((self._key(k), x.stored().cpu()) for k, x in self._vectors.items())

    def logits(self, ids: torch.Tensor, width: int | None) -> torch.Tensor:
        """`[rows, length, vocabulary]` for `ids` `[rows, length]`, at a nested format's `width`."""
        self._width, self.token_values, self._tokens = width, 0.0, ids.numel()
        for name, factors in self._vectors.items():
            path, _, key = name.rpartition(".")
            held = self._streamed.model.get_submodule(path)._parameters
            held[key] = factors.value().to(held[key].dtype)
        return self._streamed.logits(ids)

    def _product(self, call: Call) -> torch.Tensor:
        if call.is_lookup:
            return self._tables[call.name].rows(call.x)
        out = self._of_module(call)
        self.token_values += (call.x.numel() + out.numel()) / self._tokens
        return out

    def _of_module(self, call: Call) -> torch.Tensor:
        name, x = call.name, call.x
        head = self._tables.get(name)
        if isinstance(head, Head) and head.exact and not torch.is_grad_enabled():
            # Training multiplies by the exact table, but a score must see the shortlist.
            return kernels.linear(x.float() if x.is_cpu else x, head)
        entry = self._packing.modules.get(name)
        if entry and entry.right:
            # The first of the siblings that share a right factor multiplies for all.
            if entry.right == name + RIGHT or entry.right not in self._thin:
                self._thin = {entry.right: self._multiply(Call(entry.right, x))}
            call = call._replace(x=self._thin[entry.right])
        return self._multiply(call)

    def _multiply(self, call: Call) -> torch.Tensor:
        matrix = self.matrices.get(call.name) or self._frozen[call.name]
        x, runs = call.x.to(self.dtype), [(len(call.x), range(matrix.outputs))]
        if factors := self._rotations.get(call.name):
            # As `rotation.rotate`, but one product is several times faster, in both passes.
            scaled = x * (factors.value() * ROTATION_BLOCK**-0.5).to(x.dtype)
            x = (scaled.reshape(-1, ROTATION_BLOCK) @ self._hadamard).view(x.shape)
        if call.experts is not None:
            layout = self._source.checkpoint.anatomy.experts[call.name.rpartition(".")[0]]
            size = matrix.outputs // layout.experts
            runs = [(n, range(at * size, (at + 1) * size)) for at, n in call.experts.items()]
        return matrix.product(x, runs, self._width)
