"""Two server pools with the same inputs: Triton under CUDA graphs, and the PyTorch reference."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from accel.sglang.attention import PoolAttention
from accel.sglang.rows import Use
from bench.gpu.stage import Stage
from bench.kernels.operators import GROUP, format_of
from kvcache.layer import LayerSpec
from kvcache.pool.capacity import Capacity
from kvcache.pool.shared import SharedPool
from kvcache.quantization.basis import Basis, Transform
from kvcache.quantization.codecs import PAGE_TOKENS
from quant import native
from quant.kernels.check import worst_error
from quant.transforms import signed_hadamard

CAPACITY, COLUMNS = Capacity(pages=32, requests=4, sink_slots=16), 16
# The queries are rounded to 8 bits, and a last bit of the transform may tip a stored code over.
TOLERANCE = 0.1

Forward = dict[str, Any]


class ForwardMode(NamedTuple):
    """A stand-in for SGLang's enum."""

    name: str

    def is_decode_or_idle(self) -> bool:
        return self.name == "DECODE"

    def is_target_verify(self) -> bool:
        return self.name == "TARGET_VERIFY"


class Layer(NamedTuple):
    """A stand-in for SGLang's `RadixAttention`."""

    tp_q_head_num: int
    v_head_dim: int
    scaling: float


class ParityPair:
    def __init__(self, stage: Stage, kv: str) -> None:
        self._stage = stage
        self._heads, self._dim = heads, dim = stage.pick((8, 128), (1, 32))
        basis = Basis.of(0.1 * torch.randn(heads, dim), signed_hadamard(dim)[None]).to(stage.device)
        spec = LayerSpec(heads, dim, format_of(kv), Transform(basis, basis))
        self._slots = torch.zeros(CAPACITY.requests + 1, COLUMNS * PAGE_TOKENS, dtype=torch.int32)
        self.pools = [SharedPool([spec], CAPACITY, COLUMNS, stage.device) for _ in range(2)]
        self._layer = Layer(GROUP * heads, dim, dim**-0.5)
        uses = {self._layer: Use(0)}
        self._ours, self._plain = (PoolAttention(pool, self._slots, uses) for pool in self.pools)
        self.graphs: dict[tuple[int, int], tuple[list[torch.Tensor], Callable[[], Any]]] = {}

    def error(self, forward: Forward) -> float:
        """Runs one forward batch, given by SGLang's own fields and each request's `pages`."""
        for row, pages in zip(forward["req_pool_indices"], forward["pages"], strict=True):
            self._slots[row, ::PAGE_TOKENS][: len(pages)] = torch.tensor(pages) * PAGE_TOKENS
        width, requests = forward.get("draft_token_num", 1), len(forward["seq_lens"])
        rows = self._rows(sum(forward.get("extend_seq_lens", [width] * requests)))
        with native.use_backend(native.REFERENCE):
            expected = self._run(self._plain, forward, rows)
        if "extend_seq_lens" in forward:
            return worst_error(self._run(self._ours, forward, rows), expected)

        # As in SGLang, a batch is padded to a captured size with requests of one token in row 0.
        size = 1 << (requests - 1).bit_length()
        if (size, width) not in self.graphs:
            self._describe(self._ours, _padded(forward, 0, size))
            buffers = self._rows(size * width)
            q, k, v = buffers
            graph = self._stage.captured(lambda: self._ours.forward(q, k, v, self._layer, None))
            self.graphs[size, width] = buffers, graph
        buffers, graph = self.graphs[size, width]
        for buffer, new in zip(buffers, rows, strict=True):
            buffer[: len(new)] = new
        self._describe(self._ours, _padded(forward, requests, size))
        return worst_error(graph()[: len(expected)], expected)

    def _rows(self, tokens: int) -> list[torch.Tensor]:
        shapes = [(tokens, n * self._heads, self._dim) for n in (GROUP, 1, 1)]
        return [torch.randn(shape, dtype=self._stage.dtype) for shape in shapes]

    def _run(
        self, attention: PoolAttention, forward: Forward, rows: list[torch.Tensor]
    ) -> torch.Tensor:
        self._describe(attention, forward)
        return attention.forward(rows[0], rows[1], rows[2], self._layer, None)

    def _describe(self, attention: PoolAttention, forward: Forward) -> None:
        names = ("req_pool_indices", "seq_lens", "extend_prefix_lens", "extend_seq_lens")
        attention.init_forward_metadata_out_graph(
            SimpleNamespace(
                forward_mode=ForwardMode(forward["forward_mode"]),
                spec_info=SimpleNamespace(draft_token_num=forward.get("draft_token_num")),
                extend_prefix_lens_cpu=forward.get("extend_prefix_lens"),
                extend_seq_lens_cpu=forward.get("extend_seq_lens"),
                **{name: torch.tensor(forward[name]) for name in names if name in forward},
            )
        )


def _padded(forward: Forward, kept: int, size: int) -> Forward:
    fills = {"req_pool_indices": 0, "seq_lens": 1}
    return forward | {k: forward[k][:kept] + [fill] * (size - kept) for k, fill in fills.items()}
