"""The manual's table of features that go together."""

import functools
import itertools

import pytest
import torch

import accel
from accel.hf.cache import CACHE_KEYWORD
from tests import manual, tiny
from tests.drafting.networks import CONFIGS, METHOD_CONFIGS, saved
from tests.eviction.test_host import generated

pytestmark = pytest.mark.filterwarnings("ignore:.* ruins this model")
STORED = {
    "Packed head": {"head": "archead"},
    "RRQ weights": {"weights": "rrq"},
    "RRQ drafts": {"weights": "rrq"},
}
LOADED = {
    "Packed KV": {"kv": "int4"},
    "Eviction": {"evict": "key-norm", "kv_budget": 192},
    "Key scan": {"scan": "fathom", "scan_keys": 128, "scan_from": 300},
}
DRAFTS = {
    "Lookup": "lookup",
    "N-grams": "ngram",
    "Smaller model": "a packed copy of the model",
    "Block drafter": CONFIGS["mlp head"],
    "AdaMTP": "its fixture",
    "KVShot drafter": METHOD_CONFIGS["hybrid"],
    "RRQ drafts": "rrq6",
}


def documented():
    lines = manual.text("docs/choosing.md").partition("## What goes together")[2].splitlines()
    head, _, *rows = ([c.strip() for c in line.split("|")[1:-1]] for line in lines if "|" in line)
    cells = ((row[0], *own) for row in rows for own in zip(head[1:], row[1:], strict=True))
    return [cell for cell in cells if cell[2]]


def merged(table, features):
    return {key: value for name in features for key, value in table.get(name, {}).items()}


@pytest.fixture(scope="module")
def stored(llama, tmp_path_factory):
    @functools.cache
    def make(**options):
        folder = tmp_path_factory.mktemp("pairs") / "packed"
        return accel.compress(llama, folder, **options) if options else llama

    return make


def test_the_table_has_every_pair():
    pairs = {*map(frozenset, itertools.combinations({*STORED, *LOADED, *DRAFTS}, 2))}
    listed = {frozenset(cell[:2]) for cell in documented()}
    assert listed == {pair for pair in pairs if not pair <= DRAFTS.keys()}


@pytest.mark.parametrize(("first", "second", "verdict"), documented())
@pytest.mark.slow
def test_a_pair_works_or_is_refused_at_load(stored, adamtp, tmp_path, first, second, verdict):
    pair, draft = (first, second), DRAFTS.get(first)
    load = functools.partial(accel.load, stored(**merged(STORED, pair)), **merged(LOADED, pair))
    if verdict == "no":
        with pytest.raises(accel.AccelError, match="do not go together"):
            load()
        return
    draft = stored(weights="int8") if first == "Smaller model" else draft
    draft = adamtp if first == "AdaMTP" else draft
    model = load(draft=saved(tmp_path / "drafter", draft) if isinstance(draft, dict) else draft)
    # Lookup then has a match for any token.
    prompt = [*torch.randperm(tiny.VOCABULARY).tolist(), *tiny.ids(300).tolist()]
    prompt = [token for token in prompt if token != tiny.PAD]
    cache = accel.new_cache(model)
    [answer] = generated(model, [prompt], 48, **{CACHE_KEYWORD: cache})

    logits = tiny.decoded_logits(load(), torch.tensor([prompt + answer]), len(prompt), block=1)
    assert logits[0, :-1].argmax(1).tolist() == answer[1:]
    assert (accel.stats(model).drafted_tokens > 0) == bool(draft)
    assert cache.store.specs[0].format.values.has_codes == ("Packed KV" in pair)
    assert cache.store.is_dense == ("Key scan" not in pair)
    assert bool(cache.evicting and cache.evicting.held.max() < 300) == ("Eviction" in pair)
