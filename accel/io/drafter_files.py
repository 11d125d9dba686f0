"""A drafter's folder. docs/drafters.md describes it."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from accel.errors import AccelError, explained, warn
from accel.io import drafter_config, staging
from accel.io.checkpoint import Checkpoint
from accel.io.hub import from_hub
from accel.io.json_files import read_json, write_json
from accel.io.shards import READ_ERRORS
from accel.probe.configs import text_config
from drafters.dflash.network import Network
from drafters.dflash.shape import HIDDEN_CONTEXT, Shape, Tables
from drafters.methods.assembly import assemble
from quant.weights import Weight

FORMAT_VERSION = 1
CONFIG, WEIGHTS, VOCABULARY = FILES = ("config.json", "model.safetensors", "draft_vocabulary.json")
_EMBEDDING, _HEAD, _OFFSETS = "embed_tokens.weight", "lm_head.weight", "d2t"
# Tensors that other tools store for training, or for a scheduler that the controller replaces.
_UNUSED = ("t2d", "verifier_", "confidence_head.", "rotary_emb.")


@dataclass(frozen=True)
class DrafterFiles:
    """`origin` says how accel trained it, and is empty for other drafters."""

    name: str
    folder: Path
    shape: Shape
    target_layers: int | None
    origin: dict[str, Any]

    @classmethod
    def find(cls, source: str | Path, token: Any = None) -> "DrafterFiles":
        """Downloads it if needed, and validates everything except the tensors' values."""
        name, folder = str(source), folder_of(source, token)
        config = read_json(folder / CONFIG)
        with explained(f"cannot use the drafter {name}", AccelError):
            return cls._from_config(name, folder, drafter_config.flattened(config))

    @classmethod
    def _from_config(cls, name: str, folder: Path, fields: dict[str, Any]) -> "DrafterFiles":
        if drafter_config.is_self_drafter(fields):
            raise AccelError(f"it is {fields.get('method')}'s, and not a block drafter")
        origin = origin_in(fields)
        if (folder / "mask_embedding.pt").exists():
            raise AccelError("its mask_embedding.pt is a pickle, and accel reads none")
        shape, sizes = drafter_config.read_shape(fields), tensor_sizes(folder)
        head_rows = (sizes.get(_HEAD) or [0])[0]
        shape = replace(shape, has_embedding=_EMBEDDING in sizes, head_rows=head_rows)
        if (method := shape.method) and head_rows:
            raise AccelError(f"{method.name} uses the model's output head, and it has its own")
        if (stated := fields.get("draft_vocab_size")) not in (None, head_rows or shape.vocabulary):
            raise AccelError(f"draft_vocab_size is {stated}, and {_HEAD} has {head_rows} rows")
        _check_tensors(shape, sizes)
        return cls(name, folder, shape, fields.get("num_target_layers"), origin)

    @property
    def is_private(self) -> bool:
        """Whether it may have been trained on a user's text."""
        has_read_text = self.origin.get("data") or self.origin.get("served_steps")
        return bool(has_read_text) or staging.is_private_file(self.folder / CONFIG)

    def check_fits(self, config: Any) -> None:
        """`config` is the target's transformers config."""
        if reason := next(self._mismatches(text_config(config)), None):
            raise AccelError(f"the drafter {self.name} does not fit the model: {reason}")

    def _mismatches(self, config: Any) -> Iterator[str]:
        shape, depth = self.shape, config.num_hidden_layers
        for field, ours, theirs in (
            ("hidden_size", shape.hidden, config.hidden_size),
            ("vocab_size", shape.vocabulary, config.vocab_size),
            ("num_target_layers", self.target_layers or depth, depth),
        ):
            if ours != theirs:
                yield f"its {field} is {ours}, and the model's is {theirs}"
        if max(ids := list(shape.layer_ids)) >= depth:
            yield f"its target_layer_ids are {ids}, and the model has {depth} layers"
        if shape.context != HIDDEN_CONTEXT:
            if max(ids) == depth - 1:
                yield f"it reads the cache of layer {depth}, which does not exist"
            if shape.kv_width != (width := kv_width(config)):
                yield f"its target_kv_width is {shape.kv_width}, and the model's is {width}"
        if shape.mask_token >= (tokens := shape.vocabulary):
            yield f"its mask_token_id is {shape.mask_token}, and there are {tokens} tokens"

    def differences(self, target: Checkpoint) -> list[str]:
        """How the target differs from the one that accel trained it for."""
        fingerprints = {
            "other weights": ("fingerprint", target.fingerprint()),
            "another chat template": ("template_fingerprint", template_fingerprint(target)),
        }
        return [
            what for what, (key, now) in fingerprints.items() if self.origin.get(key, now) != now
        ]

    def warn_of_differences(self, target: Checkpoint) -> None:
        for what in self.differences(target) if self.origin else ():
            warn(
                f"the drafter {self.name} was trained for a model with {what} than "
                f"{target.name}, so fewer drafts may be accepted"
            )

    def load(self, embedding: Weight, head: Weight) -> tuple[Network, Tables]:
        """The network, on the CPU, with its own embedding and head or else the target's."""
        tensors = {_plain_name(name): x for name, x in read_tensors(self.folder).items()}
        with torch.device("meta"):
            network = assemble(self.shape).requires_grad_(False)
        network.load_state_dict({name: tensors[name] for name in network.state_dict()}, assign=True)
        device, dtype = head.data.device, head.dtype
        embedding, head = (
            Weight(tensors[name].to(device, dtype)) if name in tensors else table
            for name, table in ((_EMBEDDING, embedding), (_HEAD, head))
        )
        is_head_reduced = 0 < self.shape.head_rows < self.shape.vocabulary
        ids = self._vocabulary(tensors[_OFFSETS] if is_head_reduced else None)
        return network, Tables(
            embedding, head, ids if ids is None else ids.to(device), is_head_reduced
        )

    def _vocabulary(self, offsets: torch.Tensor | None) -> torch.Tensor | None:
        ids: Any
        if offsets is not None:
            where, ids = _OFFSETS, (offsets.long() + torch.arange(len(offsets))).tolist()
        elif (self.folder / VOCABULARY).exists():
            where, ids = VOCABULARY, read_json(self.folder / VOCABULARY).get("ids")
        else:
            return None
        return token_ids(ids, self.shape.vocabulary, f"{where} of {self.name}")


def folder_of(source: str | Path, token: Any = None) -> Path:
    """A drafter's, which is downloaded if needed."""
    name, folder = str(source), Path(source).expanduser()
    if folder.is_file():
        raise AccelError(f"{name} is a file; give a folder")
    if not folder.is_dir():
        if name.startswith((".", "/", "~")):
            raise AccelError(f"there is no folder {name}")
        patterns = [CONFIG, VOCABULARY, "model*.safetensors", "mask_embedding.pt"]
        folder = Path(from_hub(snapshot_download, name, allow_patterns=patterns, token=token))
    if not (folder / CONFIG).exists():
        raise AccelError(f"{name} has no {CONFIG}: it is neither a drafter nor a model")
    return folder.resolve()


def origin_in(fields: dict[str, Any]) -> dict[str, Any]:
    origin = fields.get("accel", {})
    if not isinstance(origin, dict) or origin.get("format_version", 1) != FORMAT_VERSION:
        raise AccelError(f"its accel section is not of format {FORMAT_VERSION}; upgrade accel")
    return origin


def origin_for(target: Checkpoint) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "target": target.name,
        "fingerprint": target.fingerprint(),
        "template_fingerprint": template_fingerprint(target),
    }


def token_ids(ids: Any, vocabulary: int, where: str) -> torch.Tensor:
    """A draft vocabulary `[n]`, from the list in a file."""
    is_valid = isinstance(ids, list) and all(type(i) is int and 0 <= i < vocabulary for i in ids)
    if not is_valid or not ids:
        raise AccelError(f"{where} must give token ids below {vocabulary}")
    return torch.tensor(ids)


def write(
    folder: Path,
    network: Network,
    ids: torch.Tensor | None,
    target: Checkpoint,
    origin: dict[str, Any],
    like: DrafterFiles | None = None,
) -> None:
    """`ids` `[n]` is the draft vocabulary, if it is reduced.

    `like` is a drafter of the same shape, whose config, tensor names and own tables are kept.
    """
    depth = text_config(target.config).num_hidden_layers
    tensors = {name: x.to("cpu", torch.bfloat16) for name, x in network.state_dict().items()}
    if like:
        config = read_json(like.folder / CONFIG)
        tensors = {k: tensors.get(_plain_name(k), x) for k, x in read_tensors(like.folder).items()}
        ids = ids if (like.folder / VOCABULARY).exists() else None
    else:
        config = drafter_config.to_config(network.shape, depth, target.model_spec.context)
    if not like or like.origin:
        config["accel"] = config.get("accel", {}) | origin_for(target) | origin
    write_json(folder / CONFIG, config)
    save(folder / WEIGHTS, tensors)
    write_vocabulary(folder, ids)


def save(path: Path, tensors: dict[str, torch.Tensor], dtype: torch.dtype | None = None) -> None:
    own = {name: x.detach().to("cpu", dtype, copy=True).contiguous() for name, x in tensors.items()}
    try:
        save_file(own, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot write the drafter: {error}") from error


def write_vocabulary(folder: Path, ids: torch.Tensor | None) -> None:
    if ids is not None:
        (folder / VOCABULARY).write_text(json.dumps({"ids": ids.tolist()}) + "\n", encoding="utf-8")


def kv_width(config: Any) -> int:
    """The channels of one layer's keys, from a transformers config."""
    heads = config.num_attention_heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    return int(dim * (getattr(config, "num_key_value_heads", None) or heads))


def is_ours(folder: Path) -> bool:
    try:
        config = read_json(folder / CONFIG)
        return "accel" in config and (
            "dflash_config" in config or drafter_config.is_self_drafter(config)
        )
    except (AccelError, OSError):
        return False


def template_fingerprint(target: Checkpoint) -> str:
    template = getattr(target.tokenizer, "chat_template", None)
    return hashlib.sha256(json.dumps(template, sort_keys=True).encode()).hexdigest()


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists():
        return [folder / WEIGHTS]
    if shards := sorted(folder.glob("model-*.safetensors")):
        return shards
    raise AccelError(f"it has no {WEIGHTS}, and accel reads no pickles")


def read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    return {name: x for path in _weight_files(folder) for name, x in load_file(path).items()}


def _plain_name(name: str) -> str:
    return name.removeprefix("model.")


def tensor_sizes(folder: Path) -> dict[str, list[int]]:
    sizes = {}
    for path in _weight_files(folder):
        with explained(f"cannot read {path.name}", *READ_ERRORS), safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (not a dictionary)
                part = file.get_slice(name)
                if part.get_dtype().startswith(("F8", "I8", "U8")):
                    raise AccelError(f"{name} is quantized, to {part.get_dtype()}")
                sizes[_plain_name(name)] = part.get_shape()
    return {name: size for name, size in sizes.items() if not name.startswith(_UNUSED)}


def _check_tensors(shape: Shape, sizes: dict[str, list[int]]) -> None:
    with torch.device("meta"):
        wanted = {name: list(x.shape) for name, x in assemble(shape).state_dict().items()}
    if shape.has_embedding:
        wanted[_EMBEDDING] = [shape.vocabulary, shape.hidden]
    if shape.head_rows:
        wanted[_HEAD] = [min(shape.head_rows, shape.vocabulary), shape.hidden]
    if _OFFSETS in sizes or 0 < shape.head_rows < shape.vocabulary:
        wanted[_OFFSETS] = [shape.head_rows or shape.vocabulary]
    check_sizes(wanted, sizes)


def check_sizes(wanted: dict[str, list[int]], sizes: dict[str, list[int]]) -> None:
    for name, size in wanted.items():
        if (found := sizes.get(name, "missing")) != size:
            raise AccelError(f"the tensor {name} is {found}, and {CONFIG} needs {size}")
    if unknown := sorted(sizes.keys() - wanted.keys()):
        raise AccelError(f"it has the tensor {unknown[0]}, for which {CONFIG} has no place")
