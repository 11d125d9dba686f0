"""Keeps control characters in names and text from acting on a terminal."""

import logging
import re
from typing import Any

# All but tabs and line ends. A surrogate stands for a byte of a file name, which may be one too.
_CONTROLS = re.compile(r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    r"""With control characters spelled out, such as `\x1b`."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


class _PrintableRecord(logging.LogRecord):
    def getMessage(self) -> str:
        return printable(super().getMessage())


def escape_logs() -> None:
    """For every logger of this process, since libraries log the names that they are given."""
    logging.setLogRecordFactory(_PrintableRecord)


class PrintableStream:
    """A text stream that writes what it is given in printable form."""

    def __init__(self, stream: Any) -> None:
        self.raw_stream = stream

    def write(self, text: str) -> int:
        self.raw_stream.write(printable(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.raw_stream, name)
