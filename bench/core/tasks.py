"""Prompts to time speculation on, grouped by task."""

import ast
import random
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from accel.data import prompts
from accel.data.samples import Sample, read_samples
from accel.errors import AccelError

_FUNCTIONS = (
    '''def count_words(path, minimum=1):
    """Count how often each word appears in a text file."""
    counts = {}
    with open(path, encoding="utf-8") as file:
        for line in file:
            for word in line.lower().split():
                word = word.strip(".,;:!?")
                counts[word] = counts.get(word, 0) + 1
    frequent = {word: n for word, n in counts.items() if n >= minimum}
    return sorted(frequent.items(), key=lambda item: -item[1])''',
    '''def merge_ranges(ranges):
    """Join the ranges that overlap, and return them in order."""
    merged = []
    for start, end in sorted(ranges):
        if start > end:
            raise ValueError("a range must not end before it starts")
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end))
        else:
            merged.append((start, end))
    return merged''',
    '''def retry(action, attempts=3, delay=0.5):
    """Call an action until it succeeds, waiting longer each time."""
    for attempt in range(attempts):
        try:
            return action()
        except OSError as error:
            if attempt == attempts - 1:
                raise
            logger.warning("attempt %d failed: %s", attempt + 1, error)
            time.sleep(delay * 2 ** attempt)''',
    '''def shortest_path(graph, start, goal):
    """Find the path with the fewest edges between two nodes."""
    queue = deque([[start]])
    visited = {start}
    while queue:
        path = queue.popleft()
        if path[-1] == goal:
            return path
        for neighbour in graph.get(path[-1], []):
            if neighbour not in visited:
                visited.add(neighbour)
                queue.append(path + [neighbour])
    return None''',
)
_NEW_NAMES = ("helper", "process", "compute", "run", "solve", "handle", "apply", "step")
_GENRES = ("Write a story about", "Write an essay on", "Write a long letter about", "Describe")
_TOPICS = (
    "a winter in the mountains",
    "the history of printing",
    "life on a fishing boat",
    "an old railway station",
    "the first day at a new school",
    "a garden after a storm",
    "the making of bread",
    "a journey across a desert",
)
EDITS = tuple(
    f"Repeat this function exactly, but rename it to {name}.\n\n```python\n{function}\n```"
    for name in _NEW_NAMES
    for function in _FUNCTIONS
)
PROSE = tuple(f"{_GENRES[(n + n // 8) % 4]} {_TOPICS[n % 8]}." for n in range(32))
# These differ on purpose from the templates that drafters are trained on.
_PROBLEMS = (
    "A ferry carries {} cars on each crossing and crosses {} times a day. How many cars does it "
    "carry in a week?",
    "A baker makes {} rolls in the morning and twice as many in the afternoon. {} are not sold. "
    "How many are sold?",
    "A tank holds {} liters. A pump adds {} liters a minute, and a leak loses 2. How much does "
    "it hold after 10 minutes?",
    "A choir has {} singers. Half of them pay ${} each for a trip, and the rest pay $3. How much "
    "money is collected?",
)
MATHS = tuple(_PROBLEMS[n % 4].format(24 + 6 * n, 4 + n % 7) for n in range(32))
RANDOM_TOKENS = 64
PYTHON, DOCSTRING_CHARACTERS = "python", range(60, 400)

Tasks = dict[str, list[list[int]]]
T = TypeVar("T")


def tasks(
    tokenizer: Any, files: Sequence[str], wanted: Sequence[str], field: str | None = None
) -> Tasks:
    """The prompts of the wanted tasks, or of all, as ids."""
    found = _from_files(tokenizer, files, field) if files else _built_in(tokenizer)
    if unknown := set(wanted) - set(found):
        raise AccelError(f"there is no task {min(unknown)!r}; choose from {', '.join(found)}")
    return {name: found[name] for name in wanted or found}


def _built_in(tokenizer: Any) -> Tasks:
    return {
        "edit": [prompts.encode_prompt(tokenizer, prompt) for prompt in EDITS],
        "prose": [prompts.encode_prompt(tokenizer, prompt) for prompt in PROSE],
        "maths": [prompts.encode_prompt(tokenizer, prompt) for prompt in MATHS],
        "random": [
            prompts.arbitrary_ids(RANDOM_TOKENS, tokenizer.vocab_size, 1 + n * RANDOM_TOKENS)
            for n in range(32)
        ],
    }


def _from_files(tokenizer: Any, files: Sequence[str], field: str | None) -> Tasks:
    """A record's task is its `task` field, or else its file's name."""
    found: Tasks = {}
    for file in files:
        for sample in read_samples(file, field):
            task = found.setdefault(sample.task or Path(file).stem, [])
            task.append(prompt_of(tokenizer, sample))
    return found


def prompt_of(tokenizer: Any, sample: Sample) -> list[int]:
    return prompts.encode_chat(tokenizer, sample.as_prompt().messages, sample.tools)


def round_robin(groups: Mapping[str, Sequence[T]]) -> list[T]:
    """The first of each group, then the second of each, and so on."""
    longest = max(map(len, groups.values()))
    return [group[at] for at in range(longest) for group in groups.values() if at < len(group)]


def streams(sources: Sequence[str], field: str | None = None) -> dict[str, list[Sample]]:
    """Each file's distinct prompts, keyed by its name. The source `PYTHON` is built in."""
    found = {}
    for source in sources:
        samples = _functions() if source == PYTHON else read_samples(source, field)
        name = source if Path(source).stem in found else Path(source).stem
        chats = (replace(sample.as_prompt(), task="") for sample in samples)
        found[name] = list({repr(chat): chat for chat in chats}.values())
    return found


def _functions() -> list[Sample]:
    """Signatures and docstrings from Python's standard library, in a fixed random order."""
    found = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if not isinstance(node, ast.FunctionDef):
                continue
            if len(ast.get_docstring(node) or "") in DOCSTRING_CHARACTERS:
                node.body = node.body[:1]
                code = ast.unparse(node)
                found.append(Sample(f"Complete this function.\n\n```python\n{code}\n```"))
    return random.Random(0).sample(found, len(found))
