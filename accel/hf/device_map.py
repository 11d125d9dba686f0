"""Turns a `device_map` into a device for each module."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from accel.errors import AccelError, explained
from accel.hf.packed_modules import Packed, PackedExperts
from accel.probe.anatomy import Anatomy, holds
from accel.runtime.devices import usable_device

_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def devices_of(device_map: Any) -> Mapping[str, torch.device] | str:
    """A checked `device_map`: devices by module name, or one of transformers' strategies."""
    if isinstance(device_map, str) and device_map in _STRATEGIES:
        return device_map if torch.cuda.is_available() else {"": torch.device("cpu")}
    return _checked(device_map if isinstance(device_map, Mapping) else {"": device_map})


def planned(model: Any, anatomy: Anatomy, strategy: str) -> dict[str, torch.device]:
    """Accelerate's plan for the bytes that really move.

    It would miss packed matrices, which are not parameters, and count a vision tower. So it gets a
    flat list of parts that have only a size.
    """
    with explained(f"device_map={strategy!r} needs accelerate", ImportError):
        from accelerate.utils import get_balanced_memory, infer_auto_device_map
    part_of, sizes = _parts(model, anatomy)
    outline = nn.ModuleList(map(_Part, sizes.values()))
    whole = {"no_split_module_classes": [_Part.__name__]}
    memory = None
    if strategy != "sequential":
        memory = get_balanced_memory(outline, low_zero=strategy == "balanced_low_0", **whole)
    found = infer_auto_device_map(outline, memory, clean_result=False, **whole)
    if "disk" in found.values():
        raise AccelError("the model does not fit the free memory of the GPUs and the CPU")
    devices = _checked({part: found[str(index)] for index, part in enumerate(sizes)})
    return {name: devices[part] for name, part in part_of.items()}


class _Part(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size, dtype=torch.uint8, device="meta"), False)


def _parts(model: Any, anatomy: Anatomy) -> tuple[dict[str, str], Counter[str]]:
    """Each module's part, and each part's bytes. A layer is one part, and so are tied modules."""
    part_of: dict[str, str] = {}
    holders: dict[int, str] = {}
    sizes: Counter[str] = Counter()
    for name, module in model.named_modules():
        held = [*module.parameters(False), *module.buffers(False)]
        if isinstance(module, Packed):
            held += module.matrices if isinstance(module, PackedExperts) else [module.matrix]
        if not held or anatomy.is_idle(name):
            continue
        if anatomy.blocks and holds(anatomy.blocks, name):
            part = ".".join(name.split(".")[: anatomy.blocks.count(".") + 2])
        else:
            part = next((holders[id(x)] for x in held if id(x) in holders), name)
        part_of[name] = part
        sizes[part] += sum(x.nbytes for x in held if id(x) not in holders)
        holders |= dict.fromkeys(map(id, held), part)
    return part_of, sizes


def _checked(places: Mapping[str, Any]) -> dict[str, torch.device]:
    if "disk" in places.values():
        raise AccelError("device_map puts layers on the disk, and accel computes where weights are")
    return {
        name: usable_device(f"cuda:{place}" if isinstance(place, int) else place)
        for name, place in places.items()
    }
