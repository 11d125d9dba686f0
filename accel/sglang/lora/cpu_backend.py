"""A LoRA back end for the CPU platform.

SGLang's PyTorch one needs pinned memory, takes every verified block to have the same length, and
cannot route a prefill's rows through the head.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from sglang.srt.lora.backend.base_backend import BaseLoRABackend
from sglang.srt.lora.backend.lora_registry import register_lora_backend
from sglang.srt.lora.dense.plan import DenseLoraKind
from sglang.srt.lora.utils import generate_sequence_lengths, get_lm_head_pruned_lens

from accel.sglang import NAME


class Share(NamedTuple):
    """The rows that use the adapter in one `slot` of SGLang's buffers."""

    slot: int
    rank: int
    scaling: float
    rows: slice | torch.Tensor


@dataclass
class Routing:
    """SGLang reads or sets all fields but `shares`."""

    shares: list[Share]
    expected_tokens: int
    use_cuda_graph: bool = False
    has_active_lora: bool = True
    is_prefill: bool = False


class Backend(BaseLoRABackend):
    name = NAME
    skip_inactive_lora_batches = True

    def __init__(self, max_device_loras: int, device: torch.device, **unused: Any) -> None:
        super().__init__(max_device_loras, device)

    def prepare_lora_batch(
        self,
        forward_batch: Any,
        slots: list[int],
        ranks: list[int],
        scalings: list[float],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """`slots` has an entry for each request, and `ranks` and `scalings` for each slot."""

        def routing(owners: Sequence[int], counts: Sequence[int]) -> Routing:
            rows, first = defaultdict[int, list[int]](list), 0
            for slot, count in zip(owners, counts, strict=True):
                if ranks[slot] and count:
                    rows[slot] += range(first, first + count)
                first += count
            return Routing([Share(s, ranks[s], scalings[s], _index(rows[s])) for s in rows], first)

        self.reset_batch_state()
        counts = getattr(forward_batch.spec_info, "counts", None)
        if counts is None or not forward_batch.forward_mode.is_target_verify():
            counts = generate_sequence_lengths(forward_batch)
        self.batch_info = routing(slots, counts.tolist())
        if (pruned := get_lm_head_pruned_lens(forward_batch)) is not None:
            self.lm_head_batch_info = routing(slots, pruned)
            if passes := self._get_lm_head_pass_segments(slots, pruned):
                self.lm_head_pass_batch_infos = [routing(*segments) for segments in passes]

    def forward_with_base(
        self,
        layer: Any,
        x: torch.Tensor,
        base_fn: Callable[[], torch.Tensor],
        lora_a: torch.Tensor,
        lora_b: torch.Tensor,
        output_offset: torch.Tensor,
        offsets: Sequence[int],
        *,
        all_reduce: Callable[[torch.Tensor], torch.Tensor] | None = None,
        kind: Any = None,
        pruned_batch_info: Routing | None = None,
    ) -> torch.Tensor:
        """The layer's output on `x` `[tokens, inputs]`, or on ids `[tokens]`, with the adapters.

        Args:
            lora_a: `[slots, parts * rank, inputs]`, for a layer of fused parts.
            lora_b: `[slots, outputs, rank]`. `offsets` are the parts' bounds in `outputs`.
        """
        routing, result = pruned_batch_info or self.batch_info, base_fn()
        out = result.view(-1, result.shape[-1])
        if len(out) != routing.expected_tokens:
            raise RuntimeError(f"{routing.expected_tokens} tokens have adapters, not {len(out)}")
        for slot, rank, scaling, rows in routing.shares:
            a = lora_a[slot, : rank * (len(offsets) - 1)]
            if kind == DenseLoraKind.EMBEDDING:
                low = a.T[x.flatten()[rows]]
            else:
                low = x.flatten(0, -2)[rows] @ a.T
            own = out[rows]
            for part, (start, stop) in zip(low.split(rank, 1), pairwise(offsets), strict=True):
                own[:, start:stop].addmm_(part, lora_b[slot, start:stop, :rank].T, alpha=scaling)
            if not isinstance(rows, slice):
                out[rows] = own
        # Each rank has some of the inputs, so its adapters' terms add up like its own output.
        return all_reduce(result) if all_reduce else result


def register() -> None:
    register_lora_backend(NAME)(lambda: Backend)


def _index(rows: list[int]) -> slice | torch.Tensor:
    """A slice, if the rows are adjacent, which saves two copies."""
    is_run = rows[-1] - rows[0] + 1 == len(rows)
    return slice(rows[0], rows[-1] + 1) if is_run else torch.tensor(rows)
