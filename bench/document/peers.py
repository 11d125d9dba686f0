"""transformers and llama.cpp, each in its fastest setting.

A short trial picks that setting first, since all settings together would not fit in memory.
"""

from functools import partial

import torch

from accel.io.checkpoint import Checkpoint
from accel.utils.progress import Progress
from bench.core import timing
from bench.core.candidates import BFLOAT16, FLOAT32, Candidate, load_peer, peer_loaders
from bench.core.results import Row
from bench.document.readers import LlamaCppResuming, Reader, Resuming
from bench.document.requests import Requests
from bench.engines import alone, static_cache
from bench.engines.answering import Answerer, seconds_per_token
from bench.engines.llama_cpp.answering import LOOKUPS
from bench.engines.llama_cpp.engine import Library
from bench.engines.llama_cpp.peers import Peers
from bench.engines.static_cache import StaticAnswerer
from bench.speed.speculation import take_turns

# Without drafts all tokens take the same time, so a few are enough.
PLAIN_TOKENS = 12
TRIAL_ROUNDS, TRIAL_TOKENS = 3, 6


def transformers(
    checkpoint: Checkpoint, float32: Reader, asked: Requests, progress: Progress
) -> tuple[dict[str, Resuming], list[Row]]:
    """The faster of float32 and bfloat16, and the rows of their comparison."""
    bfloat16 = float32.continued_by(load_peer(checkpoint, torch.bfloat16), asked.shared)
    engines = {
        name: Resuming(reader, Answerer(reader.model), PLAIN_TOKENS)
        for name, reader in ((FLOAT32, float32), (BFLOAT16, bfloat16))
    }
    batches = [asked.prompts[:1]] * TRIAL_ROUNDS
    answers = take_turns(engines, batches, TRIAL_TOKENS, "Choosing transformers' dtype", progress)
    best, rows = timing.winner(seconds_per_token(answers))
    return {best: engines[best]}, rows


def transformers_on_gpu(candidate: Candidate, asked: Requests, tokens: int) -> dict[str, Resuming]:
    """Eagerly and with a static cache, on one copy of the weights."""
    [(name, load)] = peer_loaders(candidate).items()
    reader = Reader.plain(model := load(), asked.shared)
    engines = {name: Resuming(reader, Answerer(model))}
    # Any other static cache reads the document again before each answer, which is not timed.
    prefix = reader.rewound if alone.has_plain_layers(model) else None
    name, batches = name + static_cache.SUFFIX, [[prompt] for prompt in asked.prompts]
    if static := StaticAnswerer.tried(name, model, batches, tokens, prefix):
        engines[name] = Resuming(reader, static)
    return engines


def llama_cpp(
    peers: Peers,
    library: Library,
    asked: Requests,
    capacity: int,
    ends: frozenset[int],
    progress: Progress,
) -> dict[str, LlamaCppResuming]:
    """Each type of weights, with and without lookup."""
    engines = {}
    for file in peers.files:
        name, setting = f"{library.name} {file.kind}", peers.fastest_cache(file, asked.shared)
        progress(f"Reading with {name}", 0, 1)
        engine = library.engine(file.path, setting, asked.shared, capacity)
        resuming = partial(LlamaCppResuming, engine, ends, length=len(asked.shared))
        engines[name] = resuming(max_tokens=PLAIN_TOKENS)
        engines |= {f"{name}, lookup of {count}": resuming(count) for count in LOOKUPS}
        progress(f"Reading with {name}", 1, 1)
    return engines
