"""A model's folder without weights, and texts of a known length in its tokens."""

import random
from pathlib import Path

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from bench.gpu.models import QWEN3_8B, TINY
from bench.gpu.stage import Stage


def write(stage: Stage, folder: Path) -> list[str]:
    """Writes the config and a tokenizer of words, which it returns. All have the same length."""
    shape = stage.pick(QWEN3_8B, TINY | {"head_dim": 64})
    words = [f"{index:06}" for index in range(shape["vocab_size"])]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, words[0]))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)
    config = transformers.Qwen3Config(**shape, architectures=["Qwen3ForCausalLM"], dtype="bfloat16")
    config.save_pretrained(folder)
    return words


def text_of(words: list[str], tokens: int) -> str:
    """The same for every server, and another for every length, so that no prefix is cached."""
    return " ".join(random.Random(tokens).choices(words, k=tokens)) + " "
