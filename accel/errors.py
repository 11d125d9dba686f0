"""What accel raises and warns."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class AccelError(ValueError):
    """Input that accel cannot use. The message is one line that names the cause."""


class AccelWarning(UserWarning):
    """accel continues, but more slowly or less accurately than the user may expect."""


def warn(message: str) -> None:
    warnings.warn(message, AccelWarning, stacklevel=2)


def first_line(error: BaseException) -> str:
    """The first line of a library's error message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def explained(context: str, *kinds: type[Exception]) -> Iterator[None]:
    """Raises errors of these kinds as an `AccelError` whose message starts with `context`."""
    try:
        yield
    except kinds as error:
        raise AccelError(f"{context}: {first_line(error)}") from error
