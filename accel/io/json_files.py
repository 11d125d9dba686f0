"""Reads and writes the JSON of configs, manifests and saved results."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accel.errors import AccelError

# The index of the largest published checkpoints is far smaller.
MAX_BYTES = 100_000_000


def read_json(path: Path) -> dict[str, Any]:
    if (size := path.stat().st_size) > MAX_BYTES:
        raise AccelError(f"{path} has {size:,} bytes, and a JSON file may have {MAX_BYTES:,}")
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise AccelError(f"{path} is not valid JSON: {error}") from error
    except RecursionError as error:
        raise AccelError(f"{path} is nested too deeply") from error
    if not isinstance(content, dict):
        raise AccelError(f"{path} does not hold a JSON object")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


@contextmanager
def reporting_damage(subject: str, *kinds: type[Exception]) -> Iterator[None]:
    """Reports a missing or ill-typed field, or an error of these `kinds`, as damage."""
    damage: tuple[type[Exception], ...] = (TypeError, ValueError, AttributeError, *kinds)
    try:
        yield
    except KeyError as error:
        raise AccelError(f"{subject} is damaged: it lacks {error}") from error
    except damage as error:
        raise AccelError(f"{subject} is damaged: {error}") from error


def check_version(content: dict[str, Any], path: Path, newest: int) -> None:
    version = content.get("format_version")
    if type(version) is not int or version < 1:
        raise AccelError(f"{path} has no valid format_version")
    if version > newest:
        raise AccelError(
            f"{path} has format version {version}, newer than the {newest} that this accel "
            "reads; upgrade accel-llm"
        )
