"""Reads and validates the tensors of the checkpoint that is being packed."""

from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from accel.errors import AccelError
from accel.io.checkpoint import Checkpoint
from accel.io.packing_config import HEAD
from accel.io.shards import Shards
from quant.weights import TILE_DTYPES


class DenseCheckpoint:
    """`linears` names the layers' matrices, and `embedding` the table."""

    def __init__(self, checkpoint: Checkpoint, packs_layers: bool) -> None:
        self.checkpoint, config = checkpoint, checkpoint.config
        self.body: dict[str, Any] | None = getattr(config, "quantization_config", None)
        if config.model_type == "gemma3":
            raise AccelError("a multimodal checkpoint cannot be packed; save its text model first")
        if packs_layers and (self.body or config.model_type == "qwen3_moe"):
            kind = "layers that another tool has quantized" if self.body else "mixtures of experts"
            raise AccelError(f"weights='rrq' does not apply to {kind}; a packed head does")
        self.shards = Shards(checkpoint.weight_files())
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        self._prefix, self._modules = model.base_model_prefix + ".", dict(model.named_modules())
        table = model.get_input_embeddings()
        self.embedding = next(name for name, module in self._modules.items() if module is table)
        self.linears = [
            n for n, m in self._modules.items() if isinstance(m, nn.Linear | Conv1D) and n != HEAD
        ]

        shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        has_table = self.key(f"{self.embedding}.weight") in self.shards.shapes
        has_head = self.key(f"{HEAD}.weight") in self.shards.shapes
        self.is_tied = bool(config.tie_word_embeddings) and (
            not (has_table and has_head)
            or torch.equal(self._stored(self.embedding), self._stored(HEAD))
        )
        self._table = HEAD if has_head and not has_table else self.embedding
        if self.is_tied:
            del shapes[f"{self.embedding if self._table == HEAD else HEAD}.weight"]
        for name, shape in shapes.items():
            # Experts and quantized layers are stored in other shapes. Loading checks those.
            is_quantized = self.body and name.removesuffix(".weight") in self.linears
            if ".experts." not in name and not is_quantized:
                self.shards.require(self.key(name), shape)
        for name in self.shards.shapes:
            self.shards.finite(name)
        if self.matrix(HEAD).dtype not in TILE_DTYPES:
            raise AccelError(f"{checkpoint.name}'s head is already quantized")

    def key(self, name: str) -> str:
        """A tensor's name in the files. GPT-2's lack the base model's prefix."""
        short = name.removeprefix(self._prefix)
        return short if short in self.shards.shapes else name

    def matrix(self, module: str) -> torch.Tensor:
        """`[outputs, inputs]`, in the mapped file."""
        is_table = self.is_tied and module in (HEAD, self.embedding)
        tensor = self._stored(self._table if is_table else module)
        return tensor.T if isinstance(self._modules[module], Conv1D) else tensor

    def _stored(self, module: str) -> torch.Tensor:
        return self.shards.view(self.key(f"{module}.weight"))
