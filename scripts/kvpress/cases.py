"""Prints the benchmark's passages and needles as JSON. It runs in accel's environment."""

import json
import sys

from accel.resolve import locate
from bench.core import passages
from bench.quality import needles

HISTORY, SCORED, NEEDLES = 4096, 256, 16

checkpoint, _ = locate(sys.argv[1])
texts, tokenizer = passages.texts(sys.argv[2:]), checkpoint.require_tokenizer()
cut = [passages.cut(tokenizer, *text, 2, HISTORY + SCORED) for text in texts.items()]
cases = {
    "model": str(checkpoint.folder),
    "history": HISTORY,
    "passages": [ids for own in cut for ids in own],
    "needles": needles.cases(tokenizer, *next(iter(texts.items())), HISTORY, NEEDLES, True),
}
json.dump(cases, sys.stdout)
