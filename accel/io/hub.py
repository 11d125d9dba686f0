"""Downloads from the Hugging Face Hub, with errors that say what to do."""

import os
from typing import Any

from huggingface_hub import hf_hub_download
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


def has_file(name: str, filename: str, revision: str | None) -> bool:
    """Whether `name` is a hub repository with this file. Other errors show when it is fetched."""
    try:
        return not os.path.exists(name) and bool(hf_hub_download(name, filename, revision=revision))
    except Exception:
        return False
