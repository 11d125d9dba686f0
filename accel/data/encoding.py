"""Decodes text in the encodings that users save it in."""

import re
from pathlib import Path

import charset_normalizer

from accel.errors import AccelError, warn

WIDE_UNICODE = ("utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be")
# Most likely first. Windows-1252 is the only Latin one: given the others too,
# charset-normalizer 3.5 took 21 of 48 samples of Western European text for one of them.
CODE_PAGES = (
    *("cp1252", "cp1251", "gb18030", "cp932", "cp949", "big5"),
    *("cp1253", "cp1255", "cp1256"),
)


class NotTextError(AccelError):
    pass


def decode_text(raw: bytes, path: Path | str) -> str:
    """The text in any usual encoding, with plain line ends. `path` is for messages."""
    encodings = _possible_encodings(raw)
    # A charset that the text declares is no evidence: web pages and code keep it when converted.
    matches = charset_normalizer.from_bytes(raw, cp_isolation=encodings, preemptive_behaviour=False)
    if not matches and encodings == ["utf_8"]:
        line = raw.decode("utf-8", "replace").partition("\ufffd")[0].count("\n") + 1
        raise AccelError(f"{path}, line {line}: not valid UTF-8 text")
    if not matches:
        raise NotTextError(f"{path} is binary, damaged or in an unknown encoding; save it as UTF-8")
    # Break ties by our order, since the library would prefer a multi-byte encoding.
    chaos, coherence = matches[0].chaos + 0.005, matches[0].coherence - 0.02
    tied = [match for match in matches if match.chaos < chaos and match.coherence > coherence]
    # Accents come singly or in pairs, and other scripts in runs.
    if not re.search(rb"[\x80-\xff]{3}", raw):
        tied += [match for match in matches if match.encoding == "cp1252"]
    match = min(tied, key=lambda match: encodings.index(match.encoding))
    text = str(match)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise NotTextError(f"{path}, line {line}: this is binary data, not text")
    if match.encoding in CODE_PAGES:
        warn(f"{path} is read as {match.encoding}, which is a guess; if wrong, save it as UTF-8")
    return re.sub(r"\r*\n|\r", "\n", text).replace("\ufeff", "").rstrip("\x1a")


def _possible_encodings(raw: bytes) -> list[str]:
    """Unrestricted, the library takes a UTF-8 log for UTF-16, and damaged UTF-8 for a code page."""
    if 0 in raw:
        return ["utf_8", *WIDE_UNICODE]
    invalid = len(raw) - len(raw.decode("utf-8", "ignore").encode())
    is_utf8 = 3 * invalid <= len(raw) - len(raw.decode("ascii", "ignore"))
    return ["utf_8"] if is_utf8 else ["utf_16", *CODE_PAGES]
