"""How often a question gets the fact of the right document."""

import copy
import random
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch

import accel
from accel.data.framing import frame
from accel.hf.cache import CACHE_KEYWORD, PagedCache
from accel.utils.progress import Progress
from bench.core import timing
from bench.core.results import Row, Section
from bench.core.tracking import tracked
from bench.documents.methods import FULL, Method, Models, forget_pages, prefilled
from bench.documents.questions import Case, Fact
from bench.quality.needles import is_recalled


@torch.no_grad()
def is_answered(model: Any, cache: PagedCache, fact: Fact) -> bool:
    """Whether greedy decoding would write the whole value. It adds the question to the cache."""
    asked = torch.tensor([fact.needle.asked], device=model.device)
    kept = fact.needle.answer_tokens + 1
    logits = model(asked, logits_to_keep=kept, **{CACHE_KEYWORD: cache}).logits
    return is_recalled(logits[0], fact.needle)


def picking(
    methods: Mapping[str, Method],
    cases: Sequence[Case],
    questions: int,
    folder: Path,
    progress: Progress,
) -> Section:
    """Each case is asked about so many of its facts, the same for every method."""
    hits: dict[str, list[bool]] = {name: [] for name in methods}
    counts: list[int] = []
    for seed, case in enumerate(tracked(cases, "Questions", progress)):
        facts = random.Random(seed).sample(case.facts, min(questions, len(case.facts)))
        counts += [len(case.documents)] * len(facts)
        with TemporaryDirectory(dir=folder) as own:
            for name, (model, prepare, is_per_question) in methods.items():
                cache_for = prepare(case, Path(own))
                shared = None if is_per_question else cache_for(facts[0])
                caches = (copy.deepcopy(shared) if shared else cache_for(fact) for fact in facts)
                hits[name] += map(partial(is_answered, model), caches, facts)
    rows: list[Row] = []
    for name, found in hits.items():
        pairs = list(zip(found, hits[FULL], counts, strict=True))
        row: Row = {"method": name, "right": sum(found), "questions": len(found)}
        row["share_of_full_prefill"] = sum(found) / sum(hits[FULL]) if any(hits[FULL]) else None
        row["lost"] = sum(full and not own for own, full, _ in pairs)
        row["gained"] = sum(own and not full for own, full, _ in pairs)
        for count in sorted(set(counts)):
            row[f"of_{count}"] = fmean(own for own, _, n in pairs if n == count)
        rows.append(row)
    title = "Questions that must pick among documents, and the share right by their number"
    return Section("picking", title, rows)


def remembering(models: Models, cases: Sequence[Case], folder: Path, progress: Progress) -> Section:
    """Each case is one long text. All have equally many facts, and take turns."""
    memories: dict[tuple[str, int], tuple[Any, accel.DocumentMemory, Path]] = {}
    for number, case in enumerate(cases):
        for name, model in models.memories.items():
            (own := folder / f"memory-{number}").mkdir(exist_ok=True)
            memory = models.memory(name, own)
            memory.add(case.texts, progress=progress)
            memories[name, number] = model, memory, own
    results: dict[tuple[str, int], list[tuple[bool, bool, float, int]]] = {x: [] for x in memories}
    for turn in tracked(range(len(cases[0].facts)), "Recalling", progress):
        for (name, number), (model, memory, own) in memories.items():
            fact = cases[number].facts[turn]
            forget_pages(own)
            results[name, number].append(_recalled(models, model, memory, fact))
    rows: list[Row] = []
    for (name, number), outcomes in results.items():
        retrieved, right, seconds, held = zip(*outcomes, strict=True)
        rows.append(
            {
                "method": name,
                "stored_tokens": len(cases[number].documents[0]),
                "facts": len(right),
                "retrieved": sum(retrieved),
                "right": sum(right),
                "seconds_to_first_token": timing.spread(seconds),
                "cache_bytes": max(held),
                "folder_bytes": memories[name, number][1].nbytes,
            }
        )
    return Section("memory", "Facts in a memory, from disk; median (lowest–highest)", rows)


def _recalled(
    models: Models, model: Any, memory: accel.DocumentMemory, fact: Fact
) -> tuple[bool, bool, float, int]:
    """Whether the fact was retrieved and answered, the seconds, and the cache's bytes."""
    found, asked = [], frame(models.tokenizer, fact.question).question
    seconds = timing.seconds_of(lambda: found.append(memory.recall(fact.question)))
    cache = copy.deepcopy(found[0].cache)
    seconds += timing.seconds_of(lambda: prefilled(model, asked, cache))
    is_retrieved = any(fact.statement in text for text in found[0].texts)
    return is_retrieved, is_answered(model, found[0].cache, fact), seconds, cache.nbytes
