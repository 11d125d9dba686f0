"""Keeps control characters in names and text from acting on a terminal."""

import logging
import re
from typing import Any

# Controls except tabs and line ends, and surrogates: a file name's raw bytes may be controls too.
_CONTROLS = re.compile(r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    r"""The text with control characters escaped, such as `\x1b`."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


class _PrintableRecord(logging.LogRecord):
    def getMessage(self) -> str:
        return printable(super().getMessage())


def escape_logs() -> None:
    """Escape the messages of every logger, since libraries log the names that they are given."""
    logging.setLogRecordFactory(_PrintableRecord)


class PrintableStream:
    """A text stream that escapes control characters."""

    def __init__(self, stream: Any) -> None:
        self.raw_stream = stream

    def write(self, text: str) -> int:
        self.raw_stream.write(printable(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.raw_stream, name)
