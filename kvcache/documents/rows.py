"""A document's K and V in a form that can go to any position.

They are wider than the pages that they go into, since rounding them twice would double the noise.
Keys are held without RoPE, which leaves each channel a narrow range, even beside Qwen2's bias.
"""

from collections.abc import Mapping, Sequence

import torch

from kvcache.calibration.rope import Rope
from kvcache.quantization.codecs import TINY

Tensors = Mapping[str, torch.Tensor]
_TOP = 255


class DocumentWriter:
    """Collects one document from the passes that read it.

    Args:
        ropes: each layer's.
        is_exact: whether rows keep their dtype. Otherwise each channel gets 8 bits over its range.
    """

    def __init__(self, ropes: Sequence[Rope | None], is_exact: bool) -> None:
        self._ropes, self._is_exact = ropes, is_exact
        self._runs = [0] * len(ropes)
        self.tensors: dict[str, torch.Tensor] = {}
        self.begin(0)

    def begin(self, skipped: int) -> None:
        """Starts a reading from position 0, whose first `skipped` tokens are left out."""
        self._skipped, self._seen = skipped, [0] * len(self._ropes)

    def add(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        """The reading's next tokens, each `[tokens, heads, its dim]`. Keys are after RoPE."""
        seen, self._seen[layer] = self._seen[layer], self._seen[layer] + len(keys)
        if (dropped := max(0, self._skipped - seen)) >= len(keys):
            return
        positions = torch.arange(seen + dropped, self._seen[layer], device=keys.device)
        sides = {"keys": turned(keys[dropped:].float(), self._ropes[layer], -positions)}
        if values is not keys:
            sides["values"] = values[dropped:].float()
        for side, rows in sides.items():
            name = f"layers.{layer}.{self._runs[layer]}.{side}"
            if self._is_exact:
                self.tensors[name] = rows.to("cpu", keys.dtype, copy=True)
                continue
            low, high = rows.aminmax(dim=0)
            step = ((high - low) / _TOP).clamp(min=TINY)
            self.tensors[name] = ((rows - low) / step).round().byte().cpu()
            self.tensors[f"{name}.grid"] = torch.stack((low, step)).cpu()
        self._runs[layer] += 1


def placed(
    documents: Sequence[Tensors], layer: int, rope: Rope | None, start: int, like: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """One layer's keys and values `[tokens, heads, its dim]`, for documents from `start` on.

    `like` has the dtype and the device. A latent's keys are its values too.
    """
    keys = _joined(documents, layer, "keys", like.device)
    keys = turned(keys, rope, torch.arange(start, start + len(keys), device=like.device)).to(like)
    if f"layers.{layer}.0.values" not in documents[0]:
        return keys, keys
    return keys, _joined(documents, layer, "values", like.device).to(like)


def turned(keys: torch.Tensor, rope: Rope | None, positions: torch.Tensor) -> torch.Tensor:
    """Float32 `keys` `[n, heads, dim]`, rotated by `positions` `[n]` more."""
    if rope is None:
        return keys
    first, second = rope.order.view(2, -1)
    rates, quarter = torch.zeros(len(rope.order)), torch.zeros(len(rope.order), len(rope.order))
    rates[first] = rates[second] = rope.frequencies
    quarter[first, second], quarter[second, first] = 1, -1
    angles = torch.outer(positions.float(), rates.to(keys))[:, None]
    return (keys @ quarter.to(keys)).mul_(angles.sin()).addcmul_(keys, angles.cos())


def _joined(
    documents: Sequence[Tensors], layer: int, side: str, device: torch.device
) -> torch.Tensor:
    runs = []
    for tensors in documents:
        count = 0
        while (name := f"layers.{layer}.{count}.{side}") in tensors:
            runs.append((tensors[name], tensors.get(f"{name}.grid")))
            count += 1
    sizes = [len(rows) for rows, _ in runs]
    out = torch.empty(sum(sizes), *runs[0][0].shape[1:], dtype=torch.float32, device=device)
    for part, (rows, grid) in zip(out.split(sizes), runs, strict=True):
        part.copy_(rows.to(device))
        if grid is not None:
            low, step = grid.to(device)
            torch.addcmul(low, part, step, out=part)
    return out
