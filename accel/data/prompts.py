"""Built-in text, so that calibration needs no data set, and the encoding of chats."""

import json
from collections.abc import Sequence
from typing import Any

from accel.data.chat_logs import Message, Tool
from accel.errors import AccelError, first_line

PROMPTS = (
    "Write an encyclopedia entry about a medieval trading city, with dates and names.",
    "Write a Python class that parses a log file and counts errors by hour.",
    "A train covers 412 km in 3.5 hours, then 96 km in 45 minutes. Work out its mean speed.",
    "Tell a story about a lighthouse keeper who finds a letter. Use dialogue.",
    "Explain how vaccines train the immune system.",
    "Write a C function that reverses a linked list, and a test for it.",
    "Report on last night's football final as a newspaper would, with scores and quotes.",
    "Give a JSON file that describes three customers, their addresses and their orders.",
    "Write a short biography of a nineteenth-century composer.",
    "Écris un court texte sur la cuisine de ta région, puis traduis-le en anglais.",
    "Prove that the square root of 2 is irrational.",
    "Draft an email that disputes invoice 20-4471 and cites the terms of the contract.",
    "Write a SQL query and a shell script that export last month's sales to a CSV file.",
    "Compare three kinds of battery in a table, then recommend one.",
    "Describe the causes and the course of a famous naval battle.",
    "Write a JavaScript module with a debounce function, and document its options.",
)

# Enough varied tokens to estimate the mean of a layer's keys.
PROBE_TOKENS = 128
PROBE_TEXT = """\
The harbour at Velden froze in January 1893, and for eleven weeks nothing moved but the gulls.
"We'll manage," said the pilot, who had seen worse. Grain prices rose by 40 percent; the council
met twice, argued about taxes, and finally paid for a road across the ice.

def mean(values: list[float]) -> float:
    if not values:
        raise ValueError("empty list")
    return sum(values) / len(values)

Why does ice float? Water expands as it freezes, so its density falls to about 0.92 g/cm3.
"""


def encode_chat(
    tokenizer: Any, messages: Sequence[Message], tools: Sequence[Tool] = ()
) -> list[int]:
    """The ids of a chat, with the generation prompt unless it ends with an answer.

    A model without a chat template gets the messages as plain paragraphs.
    """
    if not tokenizer.chat_template:
        return list(tokenizer(as_paragraphs(messages, tools), verbose=False).input_ids)
    try:
        text = tokenizer.apply_chat_template(
            list(messages),
            tools=list(tools) or None,
            add_generation_prompt=messages[-1]["role"] != "assistant",
            tokenize=False,
        )
    except Exception as error:  # a template may raise anything
        raise AccelError(
            f"the model's chat template refuses the messages: {first_line(error)}"
        ) from error
    return list(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)


def as_paragraphs(messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
    """A chat without a template. Tools and their calls are written as JSON."""
    parts: list[Any] = list(tools)
    for message in messages:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        parts += [message["content"], *calls] if message["content"] or not calls else calls
    return "\n\n".join(
        part if isinstance(part, str) else json.dumps(part, ensure_ascii=False) for part in parts
    )


def encode_prompt(tokenizer: Any, prompt: str) -> list[int]:
    return encode_chat(tokenizer, [{"role": "user", "content": prompt}])


def probe_ids(tokenizer: Any, vocabulary: int, context: int) -> list[int]:
    """The same short input for every load of a model, from which its key means are taken."""
    ids = arbitrary_ids(PROBE_TOKENS, vocabulary)
    if tokenizer is not None:
        ids = tokenizer(PROBE_TEXT, verbose=False).input_ids + ids
    return ids[: min(PROBE_TOKENS, context)]


def arbitrary_ids(count: int, vocabulary: int, first: int = 0) -> list[int]:
    """Fixed pseudo-random ids, for a model that comes without a tokenizer."""
    return [(index * index * 2654435761 >> 7) % vocabulary for index in range(first, first + count)]
