"""Turns the records of the user's data files into texts and chats."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from accel.config.schema import Location
from accel.data import chat_logs
from accel.data.chat_logs import Message, Tool, as_string, folded, is_chat, parsed
from accel.data.encoding import NotTextError
from accel.data.records import RecordReader
from accel.errors import AccelError, warn

# A record's first non-empty field is read. `question` is GSM8K's, `turns` MT-Bench's,
# `conversations` ShareGPT's and `instruction` Alpaca's.
FIELDS = ("messages", "text", "prompt", "question", "turns", "conversations", "instruction")
CHATS = ("messages", "conversations")


@dataclass(frozen=True)
class Sample:
    """Plain `text`, or chat `messages` and their `tools`. A prompt is a chat with one message."""

    text: str = ""
    messages: tuple[Message, ...] = ()
    task: str = ""
    tools: tuple[Tool, ...] = ()

    def as_prompt(self) -> "Sample":
        """A chat for the model to answer: drop the last answer, or make the text a user message."""
        chat = self.messages or ({"role": "user", "content": self.text},)
        is_answered = len(chat) > 1 and chat[-1]["role"] == "assistant"
        return replace(self, text="", messages=chat[:-1] if is_answered else chat)


def read_data(source: Location | None, field: str | None) -> list[Sample]:
    """The samples for the options `data` and `data_field`."""
    if field is not None and not source:
        raise AccelError("data_field applies to a data file; give one with data")
    return read_samples(source, field) if source else []


def read_samples(source: Location, field: str | None = None) -> list[Sample]:
    """Every sample in a file, or in the files below a folder, in order."""
    path = Path(source).expanduser()
    if not path.exists():
        raise AccelError(f"there is no file or folder {path}")
    names = _names(field)
    reader, samples, skipped = RecordReader(path, names, field is None), [], []
    for file in _visible_files(path) if path.is_dir() else [path]:
        try:
            samples += [_sample(record, place, names) for place, record in reader.read(file)]
        except NotTextError:
            if file == path:
                raise
            skipped.append(file)
    if skipped:
        kind = "text" if field is None else "records"
        warn(f"skipped {len(skipped)} files that are not {kind}, such as {skipped[0]}")
    if not any(samples):
        raise AccelError(f"{path} holds no text")
    return [sample for sample in samples if sample]


def read_answered(source: str | Path, field: str | None = None) -> list[tuple[str, Sample, str]]:
    """The location, prompt and `answer` field of each record in a file."""
    path, names, found = Path(source).expanduser(), _names(field), []
    for place, record in RecordReader(path, names, True).read(path):
        if sample := _sample(record, place, names):
            answer = folded(record).get("answer") if isinstance(record, dict) else None
            if isinstance(answer, bool) or not isinstance(answer, str | int | float):
                raise AccelError(f"{place}: the record needs an answer, as text or a number")
            found.append((place, sample, str(answer)))
    if not found:
        raise AccelError(f"{path} holds no questions")
    return found


def _names(field: str | None) -> tuple[str, ...]:
    return FIELDS if field is None else (field.strip().lower(),)


def _visible_files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.rglob("*")):
        hidden = any(part.startswith((".", "__")) for part in path.relative_to(folder).parent.parts)
        if path.is_file() and not hidden and not path.name.startswith("."):
            yield path


def _sample(record: Any, place: str, names: tuple[str, ...]) -> Sample | None:
    """Read the record's first non-empty field among `names`. None for a blank record."""
    if record is None or record == {}:
        return None
    if isinstance(record, str | list):
        record = {"text" if isinstance(record, str) else "messages": record}
    fields = folded(record) if isinstance(record, dict) else {}
    if fields.keys().isdisjoint(names):
        wanted = "text, prompt or messages" if names is FIELDS else f"field {names[0]}"
        found = f" (it has {', '.join(fields)}); name one with --data-field" if fields else ""
        raise AccelError(f"{place}: the record has no {wanted}{found}")
    if not (name := _first_filled(fields, *names)):
        return None
    task = "" if fields.get("task") is None else str(fields["task"]).strip()
    if name == "text" or (name not in FIELDS and not is_chat(fields[name])):
        return Sample(as_string(fields[name], f"{place}: {name}"), task=task)
    tools = parsed(fields.get("tools") or fields.get("functions"))
    # Beside a bare prompt, a column of this name may be a note, such as "calculator".
    if name not in CHATS and not chat_logs.are_schemas(tools):
        tools = None
    messages = _chat(fields, name, place)
    return Sample(messages=messages, task=task, tools=chat_logs.read_tools(tools, place))


def _chat(fields: dict[str, Any], name: str, place: str) -> tuple[Message, ...]:
    def text_of(field: str) -> str:
        return as_string(fields[field], f"{place}: {field}")

    value, answers = fields[name], {"prompt": ["completion"], "instruction": ["output", "response"]}
    if name == "turns" and isinstance(value, list):
        return ({"role": "user", "content": as_string(value[0], f"{place}: turns")},)
    if name in CHATS or (name != "question" and isinstance(value, list)):
        messages = chat_logs.read_messages(value, place, fields.get("system"))
    elif name == "instruction":
        context = _first_filled(fields, "input", "context")
        content = text_of(name) + (f"\n\n{text_of(context)}" if context else "")
        asked = [{"role": "user", "content": content}]
        messages = chat_logs.read_messages(asked, place, fields.get("system"))
    else:
        messages = ({"role": "user", "content": text_of(name)},)
    if not (answer := _first_filled(fields, *answers.get(name, ()))):
        return messages
    if is_chat(fields[answer]):
        return messages + chat_logs.read_messages(fields[answer], place)
    if not isinstance(fields[answer], str | int | float):
        warn(f"the field {answer} is left out where it is neither text nor a chat")
        return messages
    # An answer may be a number, such as a class label.
    return (*messages, {"role": "assistant", "content": as_string(str(fields[answer]), answer)})


def _first_filled(fields: dict[str, Any], *names: str) -> str | None:
    for name in names:
        value = fields.get(name)
        if value is not None and value != [] and not (isinstance(value, str) and not value.strip()):
            return name
    return None
