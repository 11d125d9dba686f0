"""The operators' inputs: one layer's pages, and the tables of one forward batch."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from kvcache import descriptors
from kvcache.quantization.basis import Transform
from kvcache.quantization.codecs import PAGE_TOKENS, Codec, Format
from kvcache.quantization.layout import Pages
from quant.native import HasDescriptor, span
from quant.transfers import upload

Mode = Literal["prefill", "decode"]


@dataclass(frozen=True)
class LayerSpec:
    """How a layer stores its KV heads, and what a query sees of them.

    Attributes:
        window: a query sees only this many tokens.
        is_chunked: the window starts at a multiple of its size, instead of sliding.
        value_dim: the size of a value, if it is not `dim`.
        softcap: a logit x becomes `softcap * tanh(x / softcap)`, unless this is 0.
        is_latent: each key is also the value, and is stored once, in the keys' codec and basis.
    """

    heads: int
    dim: int
    format: Format = field(default_factory=Format)
    transform: Transform = field(default_factory=Transform)
    window: int | None = None
    is_chunked: bool = False
    value_dim: int = 0
    softcap: float = 0.0
    is_latent: bool = False

    def __post_init__(self) -> None:
        fields = vars(self)
        fields["value_dim"] = self.value_dim or self.dim
        if self.is_latent:
            fields["format"] = replace(self.format, values=self.format.keys)
            fields["transform"] = replace(self.transform, values=self.transform.keys)

    @property
    def page_bytes(self) -> int:
        """The size of 64 tokens' K and V in all heads."""
        return PAGE_TOKENS * self._row_bytes(self.format.keys, self.format.values)

    @property
    def residual_row_bytes(self) -> int:
        """The size of one token's K and V in a residual window, in all heads."""
        return self._row_bytes(self.format.residual, self.format.residual)

    def oldest_seen(self, positions: torch.Tensor) -> torch.Tensor:
        """The first position that the queries at `positions` `[...]` see."""
        if not self.window:
            return torch.zeros_like(positions)
        if self.is_chunked:
            return positions - positions % self.window
        return (positions + 1 - self.window).clamp(min=0)

    def check_queries(self, queries: torch.Tensor) -> None:
        if queries.shape[1] % self.heads or queries.shape[2:] != (self.dim,):
            raise ValueError(
                f"queries {tuple(queries.shape)} do not fit {self.heads} heads of {self.dim}"
            )

    def check_rows(self, keys: torch.Tensor, values: torch.Tensor | None) -> None:
        for name, rows, dim in (("keys", keys, self.dim), ("values", values, self.value_dim)):
            if rows is not None and rows.shape != (shape := (len(keys), self.heads, dim)):
                raise ValueError(f"{name} are {tuple(rows.shape)} where the layer needs {shape}")

    def _row_bytes(self, keys: Codec, values: Codec) -> int:
        value_bytes = 0 if self.is_latent else values.row_bytes(self.value_dim)
        return self.heads * (keys.row_bytes(self.dim) + value_bytes)


def full_attention_layers(specs: Sequence[LayerSpec]) -> list[int]:
    """The layers that evict or scan. A sliding window is bounded, and needs its tokens in order."""
    return [index for index, spec in enumerate(specs) if spec.window is None]


class Layer(HasDescriptor):
    """A pool of pages that tables point into, and a residual window for each sequence.

    The residual windows are `[residual, head, residual_pages]` pages. Their first slots hold the
    sinks, and later tokens wrap around in the remaining ones.
    """

    def __init__(self, spec: LayerSpec, device: torch.device) -> None:
        self.spec = spec
        self.keys = Pages.empty(spec.format.keys, spec.dim, True, device)
        self.residual_keys = Pages.empty(spec.format.residual, spec.dim, True, device)
        self.pools, self.residuals = [self.keys], [self.residual_keys]
        if not spec.is_latent:
            self.pools.append(Pages.empty(spec.format.values, spec.value_dim, False, device))
            self.residuals.append(Pages.empty(spec.format.residual, spec.value_dim, False, device))
        self.values, self.residual_values = self.pools[-1], self.residuals[-1]

    @property
    def nbytes(self) -> int:
        return sum(pages.data.untyped_storage().nbytes() for pages in self.pools + self.residuals)

    def grow(self, pages: int, sequences: int) -> None:
        """Makes room for this many pages, and for this many sequences' residual windows."""
        self._forget_addresses()
        for pool in self.pools:
            pool.grow(pages)
        for residual in self.residuals:
            residual.grow(sequences * self.spec.heads * self.spec.format.residual_pages)

    def repack(self, kept: torch.Tensor, pages: int) -> None:
        """Reallocates the pool with `pages` pages, starting with the pages `kept` `[n]`."""
        self._forget_addresses()
        for pool in self.pools:
            fresh = pool.data.new_empty(pages, pool.data.shape[1])
            torch.index_select(pool.data, 0, kept, out=fresh[: len(kept)])
            pool.data = fresh

    def copy_pages(self, sources: torch.Tensor, targets: torch.Tensor) -> None:
        """Copies within the pool; both arguments are page ids `[n]`."""
        for pool in self.pools:
            pool.data[targets] = pool.data[sources]

    def select_residuals(self, sequences: torch.Tensor) -> None:
        """Keeps copies of the residual windows of `sequences` `[n]`, in that order."""
        if pages := self.spec.heads * self.spec.format.residual_pages:
            self._forget_addresses()
            for residual in self.residuals:
                windows = residual.data.unflatten(0, (-1, pages))
                residual.data = windows.index_select(0, sequences).flatten(0, 1)

    def residual_places(
        self, residual: int | torch.Tensor, head: int | torch.Tensor, positions: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The residual window's pages `[n]` and slots `[n]` for `positions` `[n]`."""
        fmt = self.spec.format
        wrapped = fmt.sinks + (positions - fmt.sinks) % fmt.residual_capacity
        slots = torch.where(positions < fmt.sinks, positions, wrapped)
        first = (residual * self.spec.heads + head) * fmt.residual_pages
        return first + slots // PAGE_TOKENS, slots % PAGE_TOKENS

    @functools.cached_property
    def descriptor(self) -> descriptors.Layer:
        spec, fmt, drift = self.spec, self.spec.format, self.spec.transform.drift
        return descriptors.Layer(
            descriptors.storage(self.keys, self.residual_keys, spec.transform.keys),
            descriptors.storage(self.values, self.residual_values, spec.transform.values),
            *(spec.heads, fmt.sinks, fmt.recent, fmt.residual_pages, spec.window or 0),
            *(spec.is_chunked, spec.is_latent, spec.softcap),
            *((span(drift.table), drift.pages) if drift else ()),
        )

    def _forget_addresses(self) -> None:
        vars(self).pop("descriptor", None)


def addresses_of(layer: Layer, table: torch.Tensor) -> list[int]:
    """Where the keys, the values, their residual windows and the table are, and its columns."""
    pages = (layer.keys, layer.values, layer.residual_keys, layer.residual_values)
    return [*(part.data.data_ptr() for part in pages), table.data_ptr(), table.shape[2]]


@dataclass(frozen=True)
class Batch(HasDescriptor):
    """New tokens of several sequences, laid end to end. All tensors are int32.

    On a GPU, rows from `offsets[-1]` on are padding: they are not stored, and their output is zero.

    Attributes:
        table: `[sequences, heads, columns]` page ids. Token j is in column `j // 64 % columns`;
            only a sliding-window layer may wrap around.
        lengths: `[sequences, heads]`, the tokens stored before the new ones.
        offsets: `[sequences + 1]`, where each sequence's new tokens start.
        residual_starts: `[sequences, heads]`. Earlier tokens, except the sinks, have left the
            residual window.
        residuals: `[sequences]`, the index of each sequence's residual window.
        max_tokens: an upper bound on a sequence's new tokens, which sizes the GPU launches.
        origins: `[sequences]`, RoPE's position of each one's first token, for a drift. None is 0.
        counts: each sequence's new tokens, if the host knows them without reading `offsets`.
        has_history: false if the host knows that all `lengths` are 0.
        addresses: `addresses_of` a layer and a table, as int64 `[6]` on a GPU. The kernels then
            read it as they run, and ignore the layer's own tensors and `table`'s contents and
            width. So one CUDA graph serves any cache, however its pool moves.
        ancestors: `[tokens]`, if the new tokens are trees: see `kvcache.trees`. None is chains.
    """

    table: torch.Tensor
    lengths: torch.Tensor
    offsets: torch.Tensor
    residual_starts: torch.Tensor
    residuals: torch.Tensor
    max_tokens: int
    origins: torch.Tensor | None = None
    counts: Sequence[int] | None = None
    has_history: bool = True
    addresses: torch.Tensor | None = None
    ancestors: torch.Tensor | None = None

    def pool_places(
        self, sequence: int | torch.Tensor, head: int | torch.Tensor, positions: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The pool's pages `[n]` and slots `[n]` for `positions` `[n]`."""
        columns = positions // PAGE_TOKENS % self.table.shape[2]
        return self.table[sequence, head, columns].long(), positions % PAGE_TOKENS

    def only(self, sequence: int, count: int = 0) -> "Batch":
        """A batch of just this sequence, with `count` new tokens."""
        row = slice(sequence, sequence + 1)
        table, lengths, starts = self.table[row], self.lengths[row], self.residual_starts[row]
        offsets = upload([0, count], self.offsets.device, torch.int32)
        origins = None if self.origins is None else self.origins[row]
        return Batch(table, lengths, offsets, starts, self.residuals[row], count, origins, [count])

    def origin(self, sequence: int | torch.Tensor) -> torch.Tensor | int:
        return 0 if self.origins is None else self.origins[sequence]

    def lineage(self, tokens: slice) -> torch.Tensor | None:
        """Bool `[n, n]` for one sequence's tree: whether a token is another, or follows from it."""
        if self.ancestors is None:
            return None
        masks = self.ancestors[tokens, None]
        indices = torch.arange(len(masks), device=masks.device)
        return (masks >> indices & 1).bool() | (indices[:, None] == indices)

    def depths(self, tokens: slice) -> torch.Tensor:
        """`[n]`: how many new tokens come before each of one sequence's."""
        if (lineage := self.lineage(tokens)) is None:
            return torch.arange(tokens.stop - tokens.start, device=self.offsets.device)
        return lineage.sum(1) - 1

    def runs(self) -> list[tuple[int, int, int, slice]]:
        """`(sequence, head, stored length, new tokens)` for each head of each active sequence."""
        offsets = self.offsets.tolist()
        return [
            (sequence, head, length, slice(offsets[sequence], offsets[sequence + 1]))
            for sequence, lengths in enumerate(self.lengths.tolist())
            for head, length in enumerate(lengths)
            if offsets[sequence] < offsets[sequence + 1]
        ]

    @functools.cached_property
    def descriptor(self) -> descriptors.Batch:
        sequences, _, columns = self.table.shape
        tensors = (self.table, self.lengths, self.offsets, self.residual_starts, self.residuals)
        spans = (span(x, torch.int32) for x in (*tensors, self.origins, self.ancestors))
        return descriptors.Batch(*spans, sequences, columns)
