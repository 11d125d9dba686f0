"""The options of `export`."""

from typing import Annotated

from accel.config.model import HubOptions
from accel.config.schema import Choice

TRANSFORMERS, SGLANG, VLLM = ENGINES = ("transformers", "sglang", "vllm")


class ExportOptions(HubOptions, total=False):
    """Export."""

    engine: Annotated[str | None, Choice(ENGINES)]
    """The only engine that has to run it. By default all three must, and a layer that one of them
    cannot run packed is written dense."""
