"""The settings that llama.cpp's speed on a CPU depends on, and those that are tried."""

from typing import NamedTuple


class Setting(NamedTuple):
    """`cache` is the type of K and V, and `batch` the tokens of a prompt in one pass."""

    cache: str = "f16"
    flash: bool = False
    repacks: bool = True
    batch: int = 512

    def __str__(self) -> str:
        words = [f"{self.cache} cache", *["flash"] * self.flash]
        words += ["no repacking"] * (not self.repacks)
        return ", ".join(words + [f"batches of {self.batch}"] * (self.batch != Setting().batch))


# Quantized values need flash attention.
FOR_DECODING = tuple(
    Setting(cache, flash, repacks)
    for repacks in (True, False)
    for cache, flash in (("f16", False), ("f16", True), ("q8_0", True), ("q4_0", True))
)
FOR_PROMPTS = tuple(
    Setting("f16", flash, repacks, batch)
    for repacks in (True, False)
    for flash in (False, True)
    for batch in (512, 128)
)
