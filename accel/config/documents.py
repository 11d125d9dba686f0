"""How documents that were read apart are joined."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from accel.config.schema import FOLDER, NONE, Choice, Location, Options
from accel.errors import AccelError

ATTUNER, COMEM = "attuner", "comem"
# What marks a document's start and end in a server's prompt.
SEPARATOR = "<|document|>"
_NEED_A_FOLDER = {"document_gb", "document_separator"}


class DocumentOptions(Options, total=False):
    """Documents."""

    documents: Annotated[str | None, Choice([ATTUNER, COMEM, NONE])]
    """What makes documents that were read apart read well together. Other prompts do not change."""


class FolderOptions(Options, total=False):
    """Documents."""

    document_dir: Annotated[Location | None, FOLDER]
    """Read each document once, keep it in this folder, and join them in any order. Joining changes
    the output."""
    document_gb: Annotated[float | None, Field(gt=0)]
    """The most GB that the folder holds (default 20). The least recently used documents go."""


def check_folder(options: Mapping[str, Any]) -> None:
    if not options.get("document_dir") and (given := options.keys() & _NEED_A_FOLDER):
        raise AccelError(f"{min(given)} needs a folder for documents, as in --document-dir DIR")
