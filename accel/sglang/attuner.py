"""Attuner's adapters, for reading documents, and for the tokens of a batch that follow them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.runtime_context import get_parallel

from accel.compression.stages.documents import DocumentsPart
from accel.errors import AccelError
from accel.sglang.document_marks import Marks
from accel.sglang.modules import Attention
from kvcache.kernels import Decoder
from kvcache.layer import Batch
from kvcache.quantization.codecs import PAGE_TOKENS

_NEVER = 1 << 30


class Attuner:
    """Its buffers keep their addresses, so a CUDA graph serves any mix of requests.

    Args:
        rows, tokens: the most that a batch has.
        like: has the activations' dtype and device.

    Attributes:
        share: that of the running pass's tokens which are adapted. On a GPU it stays 1.
    """

    def __init__(
        self,
        part: DocumentsPart,
        attentions: Sequence[Attention],
        rows: int,
        tokens: int,
        like: torch.Tensor,
    ) -> None:
        self._part, self._gates, self.share = part, like.new_zeros(tokens, 1), 1.0
        self._starts = torch.full((rows,), _NEVER, dtype=torch.int32, device=like.device)
        self._decoders: list[Decoder] = []
        parallel = get_parallel()
        for module, _, use in attentions:
            linear = module._modules.get("qkv_proj") or module._modules.get("q_proj")
            if linear is None:
                raise AccelError("attuner needs a query projection, and SGLang's model has none")
            for is_reading in (False, True):
                if factors := part.adapters(use.layer, is_reading).get("query"):
                    own = factors[0], factors[1].chunk(parallel.tp_size)[parallel.tp_rank]
                    hook = partial(self._adapt, is_reading, *(x.to(like) for x in own))
                    linear.register_forward_hook(hook)

    def admit(self, row: int, request: Any) -> None:
        marks, start = Marks.of(request), _NEVER
        if marks and marks.ends[-1] // PAGE_TOKENS * PAGE_TOKENS > marks.ends[0]:
            start = marks.ends[-1]
        self._starts[row].fill_(start)

    def begin(self, batch: Batch) -> None:
        count = sum(batch.counts) if batch.counts else len(batch.residuals) * batch.max_tokens
        tokens = torch.arange(count, dtype=torch.int32, device=self._gates.device)
        sequences = torch.bucketize(tokens, batch.offsets[1:-1], right=True)
        firsts = self._starts[batch.residuals] - batch.lengths[:, 0] + batch.offsets[:-1]
        self._gates[:count, 0] = tokens >= firsts[sequences]
        if tokens.is_cpu:
            self.share = float(self._gates[: int(batch.offsets[-1])].mean())

    def adapted(self, decoders: Sequence[Decoder]) -> Sequence[Decoder]:
        """The CPU's fused layers, for a pass whose tokens are all adapted."""
        self._decoders = self._decoders or [
            self._part.applied(index, d, self._gates.device, torch.bfloat16)
            for index, d in enumerate(decoders)
        ]
        return self._decoders

    def _adapt(
        self,
        is_reading: bool,
        down: torch.Tensor,
        up: torch.Tensor,
        linear: Any,
        given: Any,
        out: Any,
    ) -> None:
        """Adds to the queries in place. They come first in a joint projection."""
        backend, x = get_attn_backend(), given[0]
        if is_reading and not getattr(backend, "reads_a_document", False):
            return
        # The probe has a back end of its own too.
        if not is_reading and not (getattr(backend, "attuner", None) and self.share):
            return
        if isinstance(x, tuple):
            # Before a static FP8 projection, SGLang's norm returns codes and their scale.
            x = x[0].float() * x[1]
        thin = F.linear(x.to(down), down)
        thin = thin if is_reading else thin * self._gates[: x.shape[-2]]
        (out[0] if isinstance(out, tuple) else out)[..., : len(up)] += F.linear(thin, up)
