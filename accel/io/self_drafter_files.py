"""The folder of AdaMTP's heads or of Set Block Decoding's adapter. docs/self-drafting.md has it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError

from accel.errors import AccelError, explained
from accel.io import adapter_files, drafter_files
from accel.io.checkpoint import Checkpoint
from accel.io.drafter_config import SELF_DRAFTER
from accel.io.drafter_files import CONFIG, VOCABULARY, WEIGHTS
from accel.io.json_files import read_json, write_json
from accel.io.scorer_files import check_finite
from accel.probe.configs import text_config
from drafters.self_drafting import SELF_DRAFTERS
from drafters.self_drafting.base import SelfDrafter, Sizes
from kvcache.quantization.codecs import MAX_DECODE_TOKENS

# Far above any model's, so that a damaged config is refused before anything is built from it.
MOST_LAYERS, MOST_CHANNELS = 1024, 1 << 22


@dataclass(frozen=True)
class SelfDrafterFiles:
    """`origin` says how it was trained, and for which model."""

    name: str
    folder: Path
    method: str
    sizes: Sizes
    origin: dict[str, Any]

    @classmethod
    def find(cls, source: str | Path, token: Any = None) -> "SelfDrafterFiles":
        """Downloads it if needed, and validates everything except the tensors' values."""
        folder = drafter_files.folder_of(source, token)
        config = read_json(folder / CONFIG)
        with explained(f"cannot use the drafter {source}", AccelError):
            origin, method = drafter_files.origin_in(config), config.get("method")
            if not isinstance(method, str) or method not in SELF_DRAFTERS:
                raise AccelError(f"its method is {method!r}; accel runs {', '.join(SELF_DRAFTERS)}")
            found = cls(str(source), folder, method, _sizes_in(config), origin)
            wanted = {name: list(x.shape) for name, x in found._outline().state_dict().items()}
            drafter_files.check_sizes(wanted, drafter_files.tensor_sizes(folder))
        return found

    @property
    def kind(self) -> type[SelfDrafter]:
        return SELF_DRAFTERS[self.method]

    @property
    def has_adapter(self) -> bool:
        """Whether it was trained together with a LoRA, which lies beside it."""
        return bool(self.origin.get("has_lora"))

    def check_fits(self, target: Checkpoint) -> None:
        """A loaded model whose files are unknown has no fingerprint, and only its sizes count."""
        config, sizes = text_config(target.config), self.sizes
        is_like = (sizes.hidden, sizes.vocabulary, sizes.depth) == (
            config.hidden_size,
            config.vocab_size,
            config.num_hidden_layers,
        )
        if not is_like or target.fingerprint() not in ("", self.origin.get("fingerprint")):
            raise AccelError(
                f"the drafter {self.name} was trained for {self.origin.get('target')}, and "
                f"{target.name} is another model"
            )

    def load(self, device: torch.device) -> tuple[SelfDrafter, torch.Tensor | None]:
        """The drafter, on the CPU, and its draft vocabulary `[n]`, if that is reduced."""
        drafter, tensors = self._outline(), drafter_files.read_tensors(self.folder)
        with explained(f"the drafter {self.name} is damaged", ValueError):
            check_finite(tensors)
        drafter.load_state_dict(tensors, assign=True)
        if not (self.folder / VOCABULARY).exists():
            return drafter, None
        listed = read_json(self.folder / VOCABULARY).get("ids")
        where = f"{VOCABULARY} of {self.name}"
        return drafter, drafter_files.token_ids(listed, self.sizes.vocabulary, where).to(device)

    def _outline(self) -> SelfDrafter:
        with torch.device("meta"):
            return self.kind(self.sizes).requires_grad_(False)


def write(
    folder: Path,
    method: str,
    drafter: SelfDrafter,
    ids: torch.Tensor | None,
    target: Checkpoint,
    origin: dict[str, Any],
) -> None:
    """`ids` `[n]` is the draft vocabulary, if it is reduced."""
    config = {"architectures": [SELF_DRAFTER], "method": method, "sizes": asdict(drafter.sizes)}
    write_json(folder / CONFIG, config | {"accel": drafter_files.origin_for(target) | origin})
    drafter_files.save(folder / WEIGHTS, drafter.state_dict(), torch.bfloat16)
    drafter_files.write_vocabulary(folder, ids)


def write_lora(
    folder: Path, factors: Mapping[str, tuple[torch.Tensor, torch.Tensor]], target: Checkpoint
) -> None:
    """In PEFT's format. `factors` has each module's `[rank, inputs]` and `[outputs, rank]`."""
    tensors = {
        f"base_model.model.{name}.lora_{letter}.weight": factor
        for name, both in factors.items()
        for letter, factor in zip("AB", both, strict=True)
    }
    rank = len(next(iter(tensors.values())))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": target.name,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": sorted({name.rpartition(".")[2] for name in factors}),
    }
    write_json(folder / adapter_files.CONFIG, config)
    drafter_files.save(folder / adapter_files.WEIGHTS, tensors, torch.float32)


def _sizes_in(config: Mapping[str, Any]) -> Sizes:
    try:
        sizes = TypeAdapter(Sizes).validate_python(config.get("sizes"))
    except ValidationError as failure:
        error = failure.errors()[0]
        raise AccelError(f"sizes {' '.join(map(str, error['loc']))}: {error['msg']}") from None
    limits = {
        "drafts": range(1, MAX_DECODE_TOKENS),
        "passes": range(1, MAX_DECODE_TOKENS),
        "depth": range(1, MOST_LAYERS),
        "layers": range(MOST_LAYERS),
        "layer_ids": range(sizes.depth),
    }
    for name, value in asdict(sizes).items():
        numbers = sum(value, ()) if name == "widths" else value if name == "layer_ids" else (value,)
        if any(number not in limits.get(name, range(MOST_CHANNELS)) for number in numbers):
            raise AccelError(f"sizes {name} is {value}, which is out of range")
    return sizes
