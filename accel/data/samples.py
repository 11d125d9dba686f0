"""Reads the text that users give with `--data`, as they happen to save it."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import charset_normalizer

from accel.data import chat_logs, csv_files
from accel.data.chat_logs import Message, Tool, as_string, folded, is_chat, parsed
from accel.errors import AccelError, warn

# The last two are those of GSM8K and of MT-Bench, whose first turn is taken.
FIELDS = ("messages", "text", "prompt", "question", "turns")
WIDE_UNICODE = ("utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be")
# The likelier come first. Windows-1252 is the only Latin one: given the others too,
# charset-normalizer 3.5 took 21 of 48 samples of Western European text for one of them.
CODE_PAGES = (
    *("cp1252", "cp1251", "gb18030", "cp932", "cp949", "big5"),
    *("cp1253", "cp1255", "cp1256"),
)


@dataclass(frozen=True)
class Sample:
    """Plain `text`, or chat `messages` and their `tools`. A prompt is a chat with one message."""

    text: str = ""
    messages: tuple[Message, ...] = ()
    task: str = ""
    tools: tuple[Tool, ...] = ()

    def as_prompt(self) -> "Sample":
        """A chat for the model to answer: without its last answer, or with the text as asked."""
        chat = self.messages or ({"role": "user", "content": self.text},)
        is_answered = len(chat) > 1 and chat[-1]["role"] == "assistant"
        return replace(self, text="", messages=chat[:-1] if is_answered else chat)


class NotTextError(AccelError):
    pass


def read_samples(source: str | Path) -> list[Sample]:
    """Every sample in a file, or in the files below a folder, in order."""
    path = Path(source).expanduser()
    if not path.exists():
        raise AccelError(f"there is no file or folder {path}")
    samples = list(_read_folder(path) if path.is_dir() else _read_file(path))
    if not samples:
        raise AccelError(f"{path} holds no text")
    return samples


def read_answered(source: str | Path) -> list[tuple[str, Sample, str]]:
    """Each prompt in a file, between its place and its record's `answer`."""
    path, found = Path(source).expanduser(), []
    for place, record in _records(path):
        if sample := _sample(record, place):
            answer = folded(record).get("answer") if isinstance(record, dict) else None
            if isinstance(answer, bool) or not isinstance(answer, str | int | float):
                raise AccelError(f"{place}: the record needs an answer, as text or a number")
            found.append((place, sample, str(answer)))
    if not found:
        raise AccelError(f"{path} holds no questions")
    return found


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
    # Among equals, the library would prefer an encoding with several bytes to a character.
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
    """Given all, the library takes a UTF-8 log for UTF-16, and damaged UTF-8 for a code page."""
    if 0 in raw:
        return ["utf_8", *WIDE_UNICODE]
    invalid = len(raw) - len(raw.decode("utf-8", "ignore").encode())
    is_utf8 = 3 * invalid <= len(raw) - len(raw.decode("ascii", "ignore"))
    return ["utf_8"] if is_utf8 else ["utf_16", *CODE_PAGES]


def _read_folder(folder: Path) -> Iterator[Sample]:
    skipped, size = [], 0
    for path in sorted(folder.rglob("*")):
        hidden = any(part.startswith((".", "__")) for part in path.relative_to(folder).parent.parts)
        if path.is_file() and not hidden and not path.name.startswith("."):
            try:
                yield from _read_file(path)
            except NotTextError:
                skipped.append(path)
            else:
                _check_size(size := size + path.stat().st_size, folder)
    if skipped:
        warn(f"skipped {len(skipped)} files that are not text, such as {skipped[0]}")


def _read_file(path: Path) -> Iterator[Sample]:
    for place, record in _records(path):
        if sample := _sample(record, place):
            yield sample


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    """Each with its place, for messages. A plain text is one record."""
    try:
        _check_size(path.stat().st_size, path)
        text, suffix = decode_text(path.read_bytes(), path), path.suffix.lower()
    except OSError as error:
        raise AccelError(f"cannot read {path}: {error.strerror}") from error
    if not text.strip():
        return
    if suffix not in (".json", ".jsonl", ".ndjson", ".csv", ".tsv"):
        yield str(path), text.strip("\n")
        return
    for place, record in (_json_records if "json" in suffix else _csv_records)(text, path):
        yield f"{path}, {place}", record


def most_bytes() -> int:
    """Reading holds several copies of a text, so more would only end in the kernel's kill."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4


def _check_size(size: int, path: Path) -> None:
    if size > (most := most_bytes()):
        raise AccelError(
            f"{path} has more than {most:,} bytes, a quarter of the memory; give a sample of it"
        )


def _json_records(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """JSON and JSON Lines are both a run of values, whatever the file is called."""
    decoder, content = json.JSONDecoder(strict=False), re.compile(r"\S")
    position, counted, line = 0, 0, 1
    while start := content.search(text, position):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            # A JSON Lines record that is cut short fails only in the line after it.
            is_record = path.suffix.lower() != ".json" and text[counted : counted + 2] not in (
                "{\n",
                "[\n",
            )
            raise AccelError(
                f"{path}, line {line if is_record else error.lineno}: invalid JSON ({error.msg})"
            ) from error
        except RecursionError as error:
            raise AccelError(f"{path}, line {line}: the JSON is nested too deeply") from error
        if isinstance(value, dict) and not _has_field(value):
            lists = [item for item in value.values() if isinstance(item, list)]
            is_whole_file = not content.search(text, position) and not text[:counted].strip()
            value = lists[0] if len(lists) == 1 and is_whole_file else value
        if isinstance(value, list) and (not is_chat(value) or any(map(_has_field, value))):
            yield from ((f"line {line}, item {n}", item) for n, item in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _csv_records(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    for line, record in csv_files.read_rows(text, path, FIELDS, ("answer", "task", "tools")):
        # A cell spells a list as text.
        if is_chat(chat := parsed(record.get("prompt"))):
            record["prompt"] = chat
        if isinstance(turns := parsed(record.get("turns")), list):
            record["turns"] = turns
        yield f"line {line}", record


def _has_field(record: dict[str, Any]) -> bool:
    return not folded(record).keys().isdisjoint(FIELDS)


def _sample(record: Any, place: str) -> Sample | None:
    """None for a blank record."""
    if record is None or record == {}:
        return None
    if isinstance(record, str | list):
        record = {"text" if isinstance(record, str) else "messages": record}
    fields = folded(record) if isinstance(record, dict) else {}
    if not set(fields) & set(FIELDS):
        found = f" (it has {', '.join(fields)})" if fields else ""
        raise AccelError(f"{place}: the record has no text, prompt or messages{found}")
    task = "" if fields.get("task") is None else str(fields["task"]).strip()
    for name in FIELDS:
        value = fields.get(name)
        if value is None or value == [] or (isinstance(value, str) and not value.strip()):
            continue
        if name == "messages" or (name == "prompt" and isinstance(value, list)):
            messages = chat_logs.read_messages(value, place, fields.get("system"))
        else:
            first = value[0] if name == "turns" and isinstance(value, list) else value
            text = as_string(first, f"{place}: {name}")
            if name == "text":
                return Sample(text, task=task)
            messages = ({"role": "user", "content": text},)
        tools = parsed(fields.get("tools") or fields.get("functions"))
        # Beside a bare prompt, a column of this name may be a note, such as "calculator".
        if name != "messages" and not chat_logs.are_schemas(tools):
            tools = None
        return Sample(messages=messages, task=task, tools=chat_logs.read_tools(tools, place))
    return None
