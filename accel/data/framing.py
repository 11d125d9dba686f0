"""How documents and a question about them make up a prompt."""

from typing import Any, NamedTuple

from accel.data.prompts import encode_prompt
from accel.errors import AccelError

_MARK = "<<the documents>>"


class Frame(NamedTuple):
    """The ids before the documents, which no question changes, and those after them."""

    start: list[int]
    question: list[int]


def frame(tokenizer: Any, question: str, is_chat: bool = True) -> Frame:
    """The documents open the user's turn."""
    if not is_chat or not tokenizer.chat_template:
        first = tokenizer(_MARK).input_ids[0]
        return Frame([first] * (first == tokenizer.bos_token_id), encode(tokenizer, question))
    start, mark, rest = tokenizer.decode(encode_prompt(tokenizer, _MARK)).partition(_MARK)
    if not mark:
        raise AccelError("the model's chat template changes the user's text; turn the chat off")
    return Frame(encode(tokenizer, start), encode(tokenizer, question + rest))


def encode_document(tokenizer: Any, text: str) -> list[int]:
    """A blank line ends it. The name of a special token in it stays text."""
    return encode(tokenizer, text.strip() + "\n\n", split_special_tokens=True)


def encode(tokenizer: Any, text: str, **options: Any) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False, verbose=False, **options).input_ids)
