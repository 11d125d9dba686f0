"""Finds a model's files, on disk or on the Hugging Face Hub. It never runs code from them."""

import functools
import hashlib
import json
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer
from transformers.quantizers.auto import AutoHfQuantizer

from accel.config.weights import WeightSettings
from accel.errors import AccelError, explained, first_line
from accel.io import drafter_config, third_party
from accel.io.hub import find_folder, from_hub, is_hub_id
from accel.io.json_files import read_json
from accel.io.packing_config import PackingConfig, check_options, is_packed
from accel.io.shards import INDEX, WHOLE, Shards
from accel.io.third_party import Devices
from accel.probe.anatomy import Anatomy, anatomy_of
from accel.probe.configs import auto_class
from accel.probe.model_spec import ModelSpec

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    # A server does not start on a model with a vision tower unless it has its processor.
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)
MODEL_FILES = ("generation_config.json", "model*.safetensors", INDEX)
MANIFEST = "accel.json"
# A part's tensors are in accel.NAME.safetensors. The first three parts' files have no prefix.
BUNDLE_FILES = (MANIFEST, *(f"{name}.safetensors" for name in ("accel.*", "kv", "evict", "scan")))
FINGERPRINT_ROWS = 8
_FLOATS = {"F64": torch.float32, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}

# True while accel calls `from_pretrained`, and so applies a bundle's settings itself.
is_own_load = ContextVar("is_own_load", default=False)


@dataclass(frozen=True)
class Checkpoint:
    """`name` is a hub id, which has a `revision`, or the absolute path of a folder."""

    name: str
    folder: Path
    revision: str | None = None
    chosen: WeightSettings = field(default_factory=WeightSettings)
    subfolder: str = ""

    @classmethod
    def find(
        cls, source: str | Path, is_checked: bool = False, subfolder: str = "", **hub: Any
    ) -> "Checkpoint":
        """Downloads the model if needed, but rejects an unsupported one before its weights.

        `hub` has the `revision` and the `token`. SGLang's plugin has its own check, and sets
        `is_checked`.
        """
        return cls.find_config(source, subfolder, **hub).fetched(hub.get("token"), is_checked)

    @classmethod
    def find_config(cls, source: str | Path, subfolder: str = "", **hub: Any) -> "Checkpoint":
        """As `find`, but downloads only the config."""
        if is_hub_id(name := str(source)):
            path = from_hub(
                hf_hub_download, name, filename="config.json", subfolder=subfolder, **hub
            )
            snapshot = Path(path).parents[len(Path(subfolder).parts)]
            return cls(name, Path(path).parent, snapshot.name, subfolder=subfolder)
        if Path(name).expanduser().is_file():
            raise AccelError(f"{name} is a file; give the folder of a model or bundle")
        folder = find_folder(name, (), subfolder)
        return cls(str(folder), folder)

    def fetched(self, token: Any = None, is_checked: bool = False) -> "Checkpoint":
        """The result of `find_config` with all its files."""
        if not is_checked:
            anatomy_of(self.config)
        if not self.revision:
            return self
        patterns = ["config.json", *MODEL_FILES, *TOKENIZER_FILES, *BUNDLE_FILES]
        folder = find_folder(
            self.name, patterns, self.subfolder, revision=self.revision, token=token
        )
        return replace(self, folder=folder)

    @functools.cached_property
    def config(self) -> Any:
        return _read_config(self.folder)

    @functools.cached_property
    def packing(self) -> PackingConfig | None:
        """What is packed and how it will be read, if this is a packed checkpoint."""
        stored: Any = read_json(self.folder / "config.json").get("quantization_config")
        return PackingConfig.read(stored).resolved(self.chosen) if is_packed(stored) else None

    def read_as(self, chosen: WeightSettings) -> "Checkpoint":
        check_options(self.packing, chosen, self.name)
        return replace(self, chosen=chosen)

    @functools.cached_property
    def anatomy(self) -> Anatomy:
        return anatomy_of(self.config)

    @property
    def model_spec(self) -> ModelSpec:
        return self.anatomy.spec

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The model's tokenizer, or None if it comes without one."""
        if not any((self.folder / name).exists() for name in TOKENIZER_FILES[:3]):
            return None
        # The tokenizers library raises plain Exception.
        with explained(f"cannot read {self.name}'s tokenizer", Exception):
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)

    def require_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise AccelError(f"{self.name} has no tokenizer, so it cannot read text")
        return self.tokenizer

    def load_plain(
        self, dtype: torch.dtype | str = "auto", device: torch.device | str | None = None
    ) -> Any:
        """The model as transformers builds it, and on `device` if one is given."""
        devices = None if device is None else {"": torch.device(device)}
        model, is_placed = self._load(dtype, devices, layers=())
        return model if is_placed or device is None else model.to(device)

    def load_stock(self, dtype: torch.dtype) -> Any:
        """As `load_plain`, for a model that is not probed, since it cannot run by itself."""
        self.weight_files()
        options = {"use_safetensors": True, "trust_remote_code": False, "use_kernels": False}
        with explained(
            f"cannot load {self.name}", OSError, RuntimeError, ValueError, SafetensorError
        ):
            model, report = auto_class(self.config).from_pretrained(
                self.folder, dtype=dtype, output_loading_info=True, **options
            )
        if missing := report["missing_keys"]:
            raise AccelError(f"{self.name} lacks the tensor {min(missing)}")
        return model

    def load_for_host(self, dtype: torch.dtype | str, devices: Devices) -> tuple[Any, bool]:
        """The model to convert, and whether a quantizer has put it on `devices` already.

        Otherwise it is on the CPU. For a GPU, it may have `IntegerLinear` layers.
        """
        anatomy = self.anatomy
        layers = anatomy.matrices.keys() - {anatomy.head, anatomy.embedding}
        return self._load(dtype, devices, layers)

    def _load(
        self, dtype: torch.dtype | str, devices: Devices | None, layers: Iterable[str]
    ) -> tuple[Any, bool]:
        self.weight_files()
        config, loading = _read_config(self.folder), None
        if self.packing:
            config.quantization_config = self.packing.as_config()
        body = self.packing.body if self.packing else third_party.quantization_of(config)
        outer = is_own_load.set(True)
        try:
            # Transformers would only warn, and take the codes for weights.
            if body and not AutoHfQuantizer.supports_quant_method(body):
                method = body["quant_method"]
                raise ValueError(f"its quantization_config has the unknown {method!r}")
            if body:
                kind = config.dtype if isinstance(dtype, str) else dtype
                loading = third_party.Loading(body, devices, kind)
                if self.packing:
                    config.quantization_config["body"] = loading.config
                else:
                    config.quantization_config = loading.config
            model, report = auto_class(config).from_pretrained(
                self.folder,
                config=config,
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=False,
                # With the kernels package, transformers would replace layers by code from the hub.
                use_kernels=False,
                output_loading_info=True,
                **(loading.keywords if loading else {}),
            )
            third_party.check_scales_are_used(report["unexpected_keys"])
            if loading:
                third_party.check_experts_scales(Shards(self.weight_files()).shapes, model)
                loading.finish(model, layers, bool(self.anatomy.experts))
        except (OSError, RuntimeError, ValueError, ImportError, SafetensorError) as error:
            raise AccelError(f"cannot load {self.name}: {first_line(error)}") from error
        finally:
            is_own_load.reset(outer)
        if missing := sorted(
            key for key in report["missing_keys"] if not self.anatomy.is_idle(key)
        ):
            more = f" and {len(missing) - 1} more" * (len(missing) > 1)
            raise AccelError(f"{self.name} lacks the tensor {missing[0]}{more}")
        model.name_or_path = model.config.name_or_path = self.name
        return model, bool(loading and loading.is_placed)

    def fingerprint(self) -> str:
        """A hash of each tensor's name and shape and a few of its rows, however it is sharded.

        A packed checkpoint keeps its source's fingerprint, so the source's drafters fit it.
        """
        if self.packing:
            return self.packing.fingerprint
        shards = Shards(self.weight_files())
        digests = {name: _sample_digest(x) for name, x in shards.views(shards.shapes)}
        return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()

    def lossless_dtype(self) -> torch.dtype:
        """The narrowest dtype that holds its unpacked tensors exactly, whatever its config says."""
        if self.packing.body if self.packing else getattr(self.config, "quantization_config", None):
            # Third-party codes times their scales may not fit in 16 bits.
            return torch.float32
        packed = tuple(f"{name}.weight" for name in self.packing.modules) if self.packing else ()
        kinds = Shards(self.weight_files()).dtypes
        found = {_FLOATS.get(kind) for name, kind in kinds.items() if not name.startswith(packed)}
        floats = [dtype for dtype in found if dtype]
        return floats[0] if len(floats) == 1 else torch.float32

    def tokenizer_files(self) -> list[str]:
        paths = (path for pattern in TOKENIZER_FILES for path in self.folder.glob(pattern))
        return [path.relative_to(self.folder).as_posix() for path in paths]

    def weight_files(self) -> list[Path]:
        whole, index = self.folder / WHOLE, self.folder / INDEX
        if whole.exists():
            return [whole]
        if not index.exists():
            raise AccelError(f"{self.name} has no model.safetensors, and accel reads no pickles")
        shards = set(read_json(index).get("weight_map", {}).values())
        return [self.folder / name for name in sorted(shards)]


def _sample_digest(tensor: torch.Tensor) -> str:
    rows = tensor.flatten(0, -2) if tensor.ndim > 1 else tensor.reshape(1, -1)
    chosen = [n * (len(rows) - 1) // (FINGERPRINT_ROWS - 1) for n in range(FINGERPRINT_ROWS)]
    values = rows[chosen].float().numpy().tobytes()
    return hashlib.sha256(str(list(tensor.shape)).encode() + values).hexdigest()


def _read_config(folder: Path) -> Any:
    if not (path := folder / "config.json").exists():
        hint = (
            "; give its base model, and this as adapter" * (folder / "adapter_config.json").exists()
        )
        raise AccelError(
            f"{folder} has no config.json or accel.json: it is not a model or bundle{hint}"
        )
    if drafter_config.is_self_drafter(fields := read_json(path)):
        raise AccelError(f"{folder} is a drafter; give its model, and this as draft")
    if not isinstance(kind := fields.get("model_type"), str) or kind not in CONFIG_MAPPING:
        raise AccelError(
            f"the {kind!r} architecture is not supported: this transformers does not have it, and "
            "accel runs no code from a checkpoint"
        )
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # validation errors have no common base
        reason = " ".join(str(error).split())
        raise AccelError(f"cannot use {path}: {reason}") from error
