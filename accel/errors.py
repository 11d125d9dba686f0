"""What accel raises and warns."""

import warnings


class AccelError(ValueError):
    """Input that accel cannot use. The message is one line that names the cause."""


class AccelWarning(UserWarning):
    """The work goes on, but more slowly or less accurately than one might expect."""


def warn(message: str) -> None:
    warnings.warn(message, AccelWarning, stacklevel=2)


def first_line(error: BaseException) -> str:
    """The start of a library's message, which may run to many lines."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
