"""Random mixes of features go through random operations, beside a dense model of the cache."""

from dataclasses import dataclass, replace
from random import Random
from unittest import mock

import pytest
import torch

from kvcache.eviction.policy import Policy
from kvcache.eviction.rule import EVICT_EVERY, Rule
from kvcache.eviction.store import EvictingStore
from kvcache.layer import LayerSpec
from kvcache.quantization.codecs import MAX_DECODE_TOKENS, Codec, Format
from kvcache.sparse.index import KeyIndex, Scan
from kvcache.sparse.memory import HostMemory
from kvcache.sparse.methods.fathom import Fathom
from kvcache.sparse.store import ScanningStore
from kvcache.store import KVStore

CPU, HEADS, DIM, SCALE = torch.device("cpu"), 2, 32, 1 / 8
SINKS, RECENT, SLIDING, SCAN_FROM = 4, 32, 40, 200
# Scores are rounded to float16, and these never tie there.
SCORES = torch.arange(0x2000, 0x6000, dtype=torch.int16).view(torch.float16).float()
FORMATS = [Format()] + [
    Format(Codec(keys), Codec(values), sinks=SINKS, recent=RECENT)
    for keys, values in ((8, 8), (4, 4), (4, 2), (2, 2))
]


class Given(Policy):
    """A token's hidden state is its score in each head."""

    def features(self, tokens, layers=slice(None)):
        return tokens.hidden.mT[..., None]


class GivenUnequal(Given):
    has_threshold = True


STORES = {
    "all": KVStore,
    "budget": lambda *a: EvictingStore(*a, Given(), Rule(SINKS, RECENT, budget=128), HEADS),
    "share": lambda *a: EvictingStore(*a, Given(), Rule(SINKS, RECENT, keep=0.4), HEADS),
    "threshold": lambda *a: EvictingStore(*a, GivenUnequal(), Rule(SINKS, RECENT, keep=0.4), HEADS),
    "scan": lambda *a: ScanningStore(
        *a, Scan(Fathom, 64, 128, SCAN_FROM, 1024, [None] * 2, False, HostMemory(None, False))
    ),
}


@dataclass(frozen=True)
class Dense:
    """One sequence. Each tensor is `[tokens, heads, ...]`."""

    keys: torch.Tensor
    values: torch.Tensor
    scores: torch.Tensor
    is_held: torch.Tensor
    scored: int = SINKS

    def __len__(self):
        return len(self.keys)

    def extended(self, count):
        """Every format stores rows of ±1 almost exactly."""
        keys, values = 2.0 * torch.randint(2, (2, count, HEADS, DIM)) - 1
        unused = SCORES[~torch.isin(SCORES, self.scores)]
        scores = unused[torch.randperm(len(unused))[: count * HEADS]].view(count, HEADS)
        new = (keys, values, scores, torch.ones(count, HEADS, dtype=torch.bool))
        old = (self.keys, self.values, self.scores, self.is_held)
        return Dense(*map(torch.cat, zip(old, new, strict=True)), self.scored)

    def cut(self, length):
        parts = (x[:length] for x in (self.keys, self.values, self.scores, self.is_held))
        return Dense(*parts, max(SINKS, min(self.scored, length)))

    def evicted(self, store, sequence):
        """The best scores stay. Only a threshold's counts are taken from the store."""
        end = len(self) - len(self) % EVICT_EVERY - RECENT
        if not isinstance(store, EvictingStore) or end <= self.scored:
            return self
        is_held, is_final = self.is_held.clone(), store.policy.has_threshold
        for head in range(HEADS):
            scored = torch.arange(self.scored if is_final else SINKS, end)
            scored = scored[is_held[scored, head]]
            ranked = scored[self.scores[scored, head].argsort()]
            wanted = store.rule.budget_at(end + RECENT) + len(self) % EVICT_EVERY
            extra = is_held[:, head].sum() - (store.held[0, sequence, head] if is_final else wanted)
            is_held[ranked[: max(0, extra)], head] = False
        return replace(self, is_held=is_held, scored=end)

    def attention(self, queries, window, chosen):
        """Of the last tokens. `chosen` has the scan's rows `[heads, keys]` by position."""
        positions = torch.arange(len(self) - len(queries), len(self))
        age = positions[:, None] - torch.arange(len(self))
        sees = ((age >= 0) & (age < (window or len(self)))).repeat(HEADS, 1, 1)
        if not window:
            sees &= self.is_held.T[:, None]
            for position, rows in chosen.items():
                own = sees[:, position - int(positions[0])]
                own &= torch.zeros_like(own).scatter(1, rows, True)
        logits = torch.einsum("qhd,khd->hqk", queries, self.keys) * SCALE
        weights = logits.masked_fill(~sees, -torch.inf).softmax(-1)
        return torch.einsum("hqk,khd->qhd", weights, self.values)


EMPTY = Dense(*torch.empty(2, 0, HEADS, DIM), torch.empty(0, HEADS), torch.empty(0, HEADS) > 0)


def one_pass(store, model, counts, mode):
    """Feeds both, compares their attention, and gives the dense model after it."""
    store.begin(counts, mode)
    model = [own.evicted(store, n).extended(counts[n]) for n, own in enumerate(model)]
    new = [range(len(own) - count, len(own)) for own, count in zip(model, counts, strict=True)]
    # Each query repeats an earlier key, which stale bit planes would not find.
    aims = [[int(torch.randint(position + 1, ())) for position in own] for own in new]
    queries = [own.keys[aim] for own, aim in zip(model, aims, strict=True)]
    scores, keys, values = (
        torch.cat([getattr(own, name)[at.start :] for own, at in zip(model, new, strict=True)])
        for name in ("scores", "keys", "values")
    )
    chosen, choose = [{} for _ in model], KeyIndex.choose

    def noted(index, query, position, *others):
        [sequence] = (n for n, own in store.scanner.indexes.items() if index in own.values())
        chosen[sequence][position] = (rows := choose(index, query, position, *others))[:, 0].long()
        assert (rows == aims[sequence][position - new[sequence].start]).any(2).all()
        return rows

    for layer, spec in enumerate(store.specs):
        if isinstance(store, EvictingStore):
            store.score_buffer.add(layer, scores, torch.cat(queries), keys, values, SCALE)
        with mock.patch.object(KeyIndex, "choose", noted):
            outs = store.attend(layer, torch.cat(queries), keys, values, SCALE).split(counts)
        for out, own, asked, rows in zip(outs, model, queries, chosen, strict=True):
            expected = own.attention(asked, spec.window, rows)
            limit = 0.04 if spec.format.keys.has_codes else 1e-4
            errors = (out - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))
            assert max(errors.tolist(), default=0) < limit and errors.isfinite().all()
    if isinstance(store, ScanningStore) and mode == "decode":
        assert [[*own] for own in chosen] == [[n for n in at if n + 1 >= SCAN_FROM] for at in new]
    store.commit()
    return [own.evicted(store, n) if mode == "prefill" else own for n, own in enumerate(model)]


def rolled_back(store, model, removed):
    lengths = [max(0, len(own) - count) for own, count in zip(model, removed, strict=True)]
    store.truncate(lengths)
    return [own.cut(length) for own, length in zip(model, lengths, strict=True)]


def after(action, store, model, random):
    def each(most):
        return [random.randint(0, most) for _ in model]

    if action == "append":
        return one_pass(store, model, [1 + count for count in each(300)], "prefill")
    if action == "verify":
        counts = each(MAX_DECODE_TOKENS)
        counts[0] = max(1, counts[0])
        model = one_pass(store, model, counts, "decode")
        return rolled_back(store, model, [random.randint(0, count) for count in counts])
    if action == "roll back":
        try:
            return rolled_back(store, model, each(100))
        except ValueError as refusal:
            assert "sliding-window" in str(refusal) or "eviction has passed" in str(refusal)
            return model
    if action == "reorder":
        order = random.choices(range(len(model)), k=random.randint(1, 3))
        store.select(order)
        return [model[n] for n in order]
    store.reset()
    assert store.nbytes == 0
    return after("append", store, [EMPTY] * random.randint(1, 3), random)


@pytest.mark.parametrize("kind", STORES)
@pytest.mark.parametrize("seed", range(20))
def test_any_mix_of_features_and_operations_matches_a_dense_cache(kind, seed):
    random = Random(f"{kind} {seed}")
    torch.manual_seed(seed)
    storage, windows = random.choice(FORMATS), random.choice([[None], [None, SLIDING]])
    store = STORES[kind]([LayerSpec(HEADS, DIM, storage, window=own) for own in windows], CPU)
    actions = ["append", "verify", "roll back", "reorder", "free"]
    model = []
    for action in ["free", *random.choices(actions, [4, 10, 3, 3, 1], k=20)]:
        model = after(action, store, model, random)
        assert store.lengths == [len(own) for own in model]
        if isinstance(store, EvictingStore):
            assert store.held[0].tolist() == [own.is_held.sum(0).tolist() for own in model]
