"""The byte layout of a page: 64 tokens of one head. No byte holds two tokens' codes.

With F = 8 / bits codes to a byte, lowest bits first:

    keys, 8 bits or more    [channel][token]
    values, 8 bits or more  [token][channel]
    keys, 4 or 2 bits       [word][token][4]; field f of byte i is channel (word·F + f)·4 + i
    values, 4 or 2 bits     [token / 4][column][token % 4]; field f is channel f·dim/F + column

So four adjacent bytes are always four terms of one sum, which is what integer dot-product
instructions add. Codes are followed by 64 bfloat16 scales and, if affine, 64 offsets.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kvcache.quantization.codecs import PAGE_TOKENS, Codec

# A view of the pages, and the index of some tokens' elements in it.
Part = tuple[torch.Tensor, tuple[torch.Tensor | slice, ...]]
# The pages `[n]` and slots `[n]` of some rows.
Places = tuple[torch.Tensor, torch.Tensor]


@dataclass
class Pages:
    """Pages of keys or of values. `data` is uint8 `[pages, page_bytes]`."""

    data: torch.Tensor
    codec: Codec
    dim: int
    holds_keys: bool

    @classmethod
    def empty(cls, codec: Codec, dim: int, holds_keys: bool, device: torch.device) -> "Pages":
        data = torch.empty(0, PAGE_TOKENS * codec.row_bytes(dim), dtype=torch.uint8, device=device)
        return cls(data, codec, dim, holds_keys)

    def grow(self, pages: int) -> None:
        """Makes room for at least this many pages. New ones are left uninitialised."""
        if pages > len(self.data):
            grown = self.data.new_empty(pages, self.data.shape[1])
            grown[: len(self.data)] = self.data
            self.data = grown

    def put(self, pages: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor) -> None:
        """Stores float32 `rows` `[n, dim]` at `pages` `[n]` and `slots` `[n]`."""
        if self.codec.has_codes:
            rows, scales = self.codec.encode(rows)
            self._scales()[pages, :, slots] = scales
        if self.codec.bits < 8:
            grouped = rows.view(len(rows), *self._field_shape())
            rows = (grouped << self._shifts()).sum(-2, dtype=torch.uint8)
        elements, index = self._locate(pages, slots)
        elements[index] = rows.to(elements.dtype)

    def get(self, pages: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        """The rows at `pages` `[n]` and `slots` `[n]`, as float32 `[n, dim]`."""
        elements, index = self._locate(pages, slots)
        rows = elements[index]
        if self.codec.bits < 8:
            rows = ((rows.unsqueeze(-2) >> self._shifts()) & (2**self.codec.bits - 1)).flatten(1)
        if self.codec.has_codes:
            return self.codec.decode(rows, self._scales()[pages, :, slots])
        return rows.float()

    def token_parts(self, pages: torch.Tensor, slots: torch.Tensor) -> list[Part]:
        """Locates the codes and scales of the rows at `pages` `[n]` and `slots` `[n]`."""
        scales = [(self._scales(), (pages, slice(None), slots))] if self.codec.has_codes else []
        return [self._locate(pages, slots), *scales]

    def move(self, sources: Places, targets: Places) -> None:
        """Copies rows byte for byte. All are read before any is written."""
        parts = zip(self.token_parts(*sources), self.token_parts(*targets), strict=True)
        for (view, source), (_, target) in parts:
            view[target] = view[source]

    def rows(self, pages: slice = slice(None)) -> list[torch.Tensor]:
        """Every slot of these pages, as a file holds it: in no kernel's layout.

        Gives the elements `[slots, dim * bits / 8 or dim]`, then any scales `[slots, 1 or 2]`.
        Field f of byte i is channel `f * dim / F + i`.
        """
        view, bits = self._by_token()[pages], self.codec.bits
        if bits < 8 and self.holds_keys:
            quads = torch.stack(_fields(view, bits), 3).flatten(2)
            view = _joined(quads.chunk(8 // bits, 2), bits).view(torch.uint8)
        scales = [self._scales()[pages].mT.flatten(0, 1)] if self.codec.has_codes else []
        return [view.flatten(0, -2), *scales]

    def set_rows(self, elements: torch.Tensor, scales: torch.Tensor | None = None) -> None:
        """The reverse of `rows`."""
        view, bits = self._by_token(), self.codec.bits
        if bits < 8 and self.holds_keys:
            quads = torch.cat(_fields(elements.view(torch.int32), bits), 1)
            elements = _joined(quads.unflatten(1, (-1, 8 // bits)).unbind(2), bits)
        view.copy_(elements.view(view.shape))
        if scales is not None:
            self._scales().mT.copy_(scales.unflatten(0, (-1, PAGE_TOKENS)))

    def _by_token(self) -> torch.Tensor:
        """A view with the tokens before the channels. Packed keys come as int32 words."""
        view = self._locate(self.data[:0], self.data[:0])[0]
        if self.codec.bits >= 8:
            return view.mT if self.holds_keys else view
        return view.view(torch.int32)[..., 0].mT if self.holds_keys else view.mT

    @property
    def _code_bytes(self) -> int:
        return PAGE_TOKENS * self.dim * self.codec.bits // 8

    def _locate(self, pages: torch.Tensor, slots: torch.Tensor) -> Part:
        codes, every = self.data[:, : self._code_bytes], slice(None)
        if self.codec.bits >= 8:
            codes = codes.view(self.codec.dtype)
            if self.holds_keys:
                return codes.unflatten(1, (self.dim, PAGE_TOKENS)), (pages, every, slots)
            return codes.unflatten(1, (PAGE_TOKENS, self.dim)), (pages, slots)
        if self.holds_keys:
            return codes.unflatten(1, (-1, PAGE_TOKENS, 4)), (pages, every, slots)
        return codes.unflatten(1, (PAGE_TOKENS // 4, -1, 4)), (pages, slots // 4, every, slots % 4)

    def _field_shape(self) -> tuple[int, ...]:
        """A row's channels, arranged with a byte's fields on the second-to-last axis."""
        fields = 8 // self.codec.bits
        columns = self.dim // fields
        return (columns // 4, fields, 4) if self.holds_keys else (fields, columns)

    def _shifts(self) -> torch.Tensor:
        bits = self.codec.bits
        return torch.arange(0, 8, bits, dtype=torch.uint8, device=self.data.device)[:, None]

    def _scales(self) -> torch.Tensor:
        return self.data[:, self._code_bytes :].view(torch.bfloat16).unflatten(1, (-1, PAGE_TOKENS))


def _fields(words: torch.Tensor, bits: int) -> list[torch.Tensor]:
    """Each field of int32 `words` `[...]`, as four codes of a byte each."""
    return [words >> shift & (2**bits - 1) * 0x01010101 for shift in range(0, 8, bits)]


def _joined(fields: Sequence[torch.Tensor], bits: int) -> torch.Tensor:
    words = fields[0].clone(memory_format=torch.contiguous_format)
    for index, field in enumerate(fields[1:], 1):
        words |= field << index * bits
    return words
