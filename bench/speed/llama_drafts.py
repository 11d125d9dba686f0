"""llama.cpp and its own speculation, as peers on the tasks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from accel.runtime.draft_sources import names_model
from accel.utils.progress import Progress
from bench.core import disk_cache
from bench.core.candidates import Candidate, candidates
from bench.engines.llama_cpp.answering import LOOKUPS, MODEL_DRAFTS, LlamaCppAnswerer
from bench.engines.llama_cpp.engine import Library
from bench.engines.llama_cpp.files import GgufFiles
from bench.engines.llama_cpp.peers import Peers, Request

# Its fastest types. A small model's rows seldom fit the others.
DRAFT_TYPES = ("Q4_0", "Q8_0")


@contextmanager
def answerers(
    request: Request,
    chosen: Sequence[Candidate],
    draft: str | None,
    prompt: Sequence[int],
    capacity: int,
    ends: frozenset[int],
    cache_dir: Path | None,
    progress: Progress,
) -> Iterator[dict[str, LlamaCppAnswerer]]:
    """Each type of weights in its fastest setting after `prompt`, with each kind of draft."""
    found = {}
    with disk_cache.opened(cache_dir, chosen[0].checkpoint) as cache, Library() as library:
        peers, smalls = Peers(request, chosen, (), cache, progress), {}
        if draft and names_model(draft):
            dense = candidates([draft], {}, ("exact",), False, chosen[0].device)[0].checkpoint
            own_cache = library.enter_context(disk_cache.opened(cache_dir, dense))
            maker = GgufFiles(dense, own_cache, [], progress)
            smalls = {kind: maker.of(kind).path for kind in DRAFT_TYPES}
        for file in peers.files:
            name, setting = f"{library.name} {file.kind}", peers.fastest_cache(file, prompt)
            reader = library.engine(file.path, setting, (), capacity)
            found[name] = LlamaCppAnswerer(reader, ends)
            for count in LOOKUPS:
                found[f"{name}, lookup of {count}"] = LlamaCppAnswerer(reader, ends, count)
            for kind, path in smalls.items():
                small = library.engine(path, setting, (), capacity)
                found[f"{name}, {kind} draft model"] = LlamaCppAnswerer(
                    reader, ends, MODEL_DRAFTS, small
                )
        yield found
