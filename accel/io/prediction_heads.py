"""The multi-token prediction head in a checkpoint (DeepSeek-V3, arXiv 2412.19437).

It is one more decoder layer, which reads a token's embedding and the model's last hidden state.
Transformers leaves its tensors out of the model.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from accel.errors import AccelError
from accel.io.checkpoint import Checkpoint
from accel.io.shards import Shards
from accel.probe.configs import text_config

ROLES = ("embedding_norm", "hidden_norm", "projection", "final_norm")
# The roles' names, and the layer's prefix, under the head's own prefix.
_QWEN = (("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"), "layers.0.")
_DEEPSEEK = (("enorm", "hnorm", "eh_proj", "shared_head.norm"), "")
# Copies of the model's own tables, and the scales of FP8 weights.
_COPIES, _SCALES = ("embed_tokens.", "shared_head."), ("weight_scale_inv", "weight_scale")
_FLOATS = ("F32", "BF16", "F16")


def head_tensors(names: Iterable[str], config: Any) -> list[str]:
    """Those of a checkpoint's tensors that belong to its heads."""
    depth, pattern = _depth(config), re.compile(r"mtp\.|model\.(?:\w+\.)?layers\.(\d+)\.")
    matches = (match for name in names if (match := pattern.match(name)))
    return [match.string for match in matches if match[1] is None or int(match[1]) >= depth]


@dataclass(frozen=True)
class PredictionHead:
    """The first head of a checkpoint. A draft of several tokens runs it again.

    Attributes:
        roles: the name of each of `ROLES` in the files.
        layer: the names of the decoder layer's tensors in the files, by their names in a layer.
        config: the model's, as transformers has it.
    """

    shards: Shards
    roles: dict[str, str]
    layer: dict[str, str]
    config: Any

    @classmethod
    def find(cls, checkpoint: Checkpoint) -> "PredictionHead | None":
        shards, config = Shards(checkpoint.weight_files()), checkpoint.config
        names = head_tensors(shards.shapes, config)
        marks = {"mtp.fc.weight": _QWEN, f"layers.{_depth(config)}.eh_proj.weight": _DEEPSEEK}
        found = [(name, own) for name in names for end, own in marks.items() if name.endswith(end)]
        if not found:
            return None
        mark, (modules, inner) = found[0]
        prefix = mark.removesuffix(f"{modules[2]}.weight")
        roles = {role: f"{prefix}{x}.weight" for role, x in zip(ROLES, modules, strict=True)}
        hidden = text_config(config).hidden_size
        for role, name in roles.items():
            shards.require(name, (hidden, 2 * hidden) if role == "projection" else (hidden,))
        layer = {x.removeprefix(prefix + inner): x for x in names if x.startswith(prefix + inner)}
        layer = {
            short: name
            for short, name in layer.items()
            if name not in roles.values()
            and not (short.startswith(_COPIES) or name.endswith(_SCALES))
        }
        head = cls(shards, roles, layer, config)
        for name in (*roles.values(), *layer.values()):
            kind = shards.dtypes[name]
            if kind not in _FLOATS and not (kind.startswith("F8") and head._scale_of(name)):
                raise AccelError(f"its head's {name} is quantized, to {kind}")
        return head

    def tensor(self, name: str) -> torch.Tensor:
        """By its name in the files. FP8 is made dense."""
        tensor = self.shards.finite(name)
        if not (scale_name := self._scale_of(name)):
            return tensor
        scales = self.shards.finite(scale_name).float()
        scales = scales if scales.ndim > 1 else scales.view(-1, 1)
        if tensor.ndim != 2 or scales.ndim != 2:
            raise AccelError(f"the scales of {name} are not those of a matrix")
        for axis, (size, count) in enumerate(zip(tensor.shape, scales.shape, strict=True)):
            # Each tool has its own field for a block's size, but all use powers of two.
            block = 1 << (-(-size // count) - 1).bit_length()
            if -(-size // block) != count:
                raise AccelError(f"the scales of {name} do not divide it into blocks")
            scales = scales.repeat_interleave(block, axis).narrow(axis, 0, size)
        return (tensor.float() * scales).bfloat16()

    def layer_config(self, vocabulary: int) -> Any:
        """That of a model whose only layer is the head's."""
        fields = text_config(self.config).to_dict()
        has_experts = any(".experts." in name for name in self.layer)
        lists = {
            "layer_types": "full_attention",
            "mlp_layer_types": ("dense", "sparse")[has_experts],
        }
        changes: dict[str, Any] = {name: [kind] for name, kind in lists.items()}
        changes |= {"first_k_dense_replace": int(not has_experts), "mlp_only_layers": []}
        changes |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
        fields |= {name: value for name, value in changes.items() if fields.get(name) is not None}
        fields |= {"num_hidden_layers": 1, "vocab_size": vocabulary, "tie_word_embeddings": True}
        fields.pop("quantization_config", None)
        return type(text_config(self.config))(**fields)

    def _scale_of(self, name: str) -> str | None:
        names = (name.removesuffix("weight") + suffix for suffix in _SCALES)
        return next((scale for scale in names if scale in self.shards.shapes), None)


def _depth(config: Any) -> int:
    return int(getattr(text_config(config), "num_hidden_layers", 1 << 30))
