"""Downloads from the Hugging Face Hub, with errors that say what to do."""

import os
import posixpath
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError

from accel.errors import AccelError, first_line

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


def from_hub(download: Any, name: str, **arguments: Any) -> str:
    try:
        return str(download(name, **arguments))
    except Exception as error:  # each HTTP client that the hub library uses has its own errors
        raise AccelError(
            f"{name!r} is not a folder, and could not be fetched from the Hugging Face Hub: "
            f"{reason_of(error)}"
        ) from error


def reason_of(error: BaseException) -> str:
    """The hub's own message, if the error was caused by an HTTP error from it."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, HfHubHTTPError):
        cause = cause.__cause__
    if cause is None or cause.response is None:
        return first_line(error)
    reason = " ".join((cause.server_message or first_line(cause)).split()).rstrip(".")
    if isinstance(cause, GatedRepoError):
        return f"{reason}. The repository is gated: ask for access on its page, and {_LOG_IN}"
    if cause.response.status_code in (401, 403, 404):
        return f"{reason}. Check the name; for a private repository, {_LOG_IN}"
    return reason


def has_file(name: str, filename: str, **hub: Any) -> bool:
    """Whether `name` is a hub repository with this file. Other errors show when it is fetched."""
    try:
        return is_hub_id(name) and bool(hf_hub_download(name, filename, **hub))
    except Exception:
        return False


def is_hub_id(name: str) -> bool:
    return not name.startswith((".", "/", "~")) and not os.path.exists(name)


def find_folder(name: str, patterns: Sequence[str], subfolder: str = "", **hub: Any) -> Path:
    """The folder of this name, or else the hub's copy of the files that match the patterns."""
    if is_hub_id(name):
        wanted = [posixpath.join(subfolder, pattern) for pattern in patterns]
        return Path(from_hub(snapshot_download, name, allow_patterns=wanted, **hub), subfolder)
    if not (folder := Path(name, subfolder).expanduser()).is_dir():
        raise AccelError(
            f"{folder} is a file; give a folder"
            if folder.exists()
            else f"there is no folder {posixpath.join(name, subfolder).rstrip('/')}"
        )
    return folder.resolve()
