"""The options of a server."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from accel.config.documents import FolderOptions, check_folder
from accel.config.draft import PREFIX_DRAFTS
from accel.config.model import BundleOptions, MethodOptions
from accel.config.schema import FOLDER, Location, Options, options_of, validate
from accel.errors import AccelError


class PoolOptions(Options, total=False):
    """KV cache."""

    pool_gb: Annotated[float | None, Field(gt=0)]
    """The most GB that the cache takes on each device (default: what is free)."""


class DraftLoadOptions(Options, total=False):
    """Drafts under load."""

    draft_requests: Annotated[int | None, Field(ge=1)]
    """The most requests that draft at once (default 64). A larger batch decodes without drafts."""


class LearnOptions(Options, total=False):
    """Learning while serving."""

    learn: Annotated[Location | None, FOLDER]
    """Train the drafter on the traffic, and keep it in this folder. Users' text is then held in
    memory for up to an hour."""
    learn_share: Annotated[float | None, Field(ge=0, le=1)]
    """The share of the cores, or of a GPU's time, that training may take (default 0.25; 0 only
    collects)."""
    learn_gb: Annotated[float | None, Field(gt=0)]
    """The most GB of traffic that are held for training (default 2)."""
    learn_device: str | None
    """Where the trainer runs (default: on the server's device)."""


class SeparatorOptions(Options, total=False):
    """Documents."""

    document_separator: Annotated[str | None, Field(min_length=1)]
    """What stands before, between and after a prompt's documents (default: <|document|>)."""


class ServeOptions(
    MethodOptions,
    BundleOptions,
    PoolOptions,
    DraftLoadOptions,
    LearnOptions,
    FolderOptions,
    SeparatorOptions,
):
    """The options of `accel serve`. SGLang takes them with the prefix `--accel-`."""


def serve_options(values: Mapping[str, Any]) -> ServeOptions:
    options = validate(ServeOptions, values)
    if options.get("draft") in PREFIX_DRAFTS:
        raise AccelError(f"draft={options['draft']!r} does not run in a server")
    if (given := options.keys() & options_of(LearnOptions)) and not options.get("learn"):
        raise AccelError(f"{min(given)} needs a folder to learn in, as in --learn DIR")
    check_folder(options)
    return options


def flag_of(name: str) -> str:
    """An option's flag in SGLang."""
    return "--accel-" + name.replace("_", "-")
