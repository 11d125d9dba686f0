"""Trees in the transformers host: with every kind of cache, the output is that of plain steps."""

import pytest
import torch

import accel
from accel.hf.cache import CACHE_KEYWORD
from drafters.verify import Tree, accept
from kvcache.store import KVStore
from quant import native
from tests import tiny, zoo
from tests.card import Card
from tests.drafting.scripted import Decoys, draft_with
from tests.drafting.test_gpu_rounds import as_on_a_gpu, assert_one_wait, on_gpu, watched
from tests.drafting.test_speculation import OPTIONS, PROMPTS, encoded, generated, oracle_for
from tests.eviction.masking import evicting
from tests.scanning.test_host import scanning

__all__ = ["as_on_a_gpu", "watched"]
pytestmark = pytest.mark.usefixtures("verify_everything")
RECORDS = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}


@pytest.fixture
def moves(monkeypatch):
    """The paths whose rows have had to move."""
    seen, stock = [], KVStore.keep_paths

    def keep_paths(store, paths):
        seen.extend(path for path in paths if list(path) != list(range(len(path))))
        stock(store, paths)

    monkeypatch.setattr(KVStore, "keep_paths", keep_paths)
    return seen


def both(model, inputs, **options):
    """The outputs without drafts and with trees."""
    options = RECORDS | options
    expected = generated(draft_with(model, None), inputs, **options)
    decoys = Decoys(oracle_for(expected, inputs).answers)
    actual = generated(draft_with(model, decoys), inputs, **options)
    assert torch.equal(actual.sequences, expected.sequences)
    return actual, expected


def logits_error(actual, expected):
    return tiny.error(torch.stack(actual.logits), torch.stack(expected.logits))


def padded(*lengths):
    mask = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    return {"input_ids": tiny.ids(*mask.shape), "attention_mask": mask.long()}


def test_a_repeated_token_leads_to_the_deeper_branch():
    tree = Tree([7, 8, 7, 9, 5], [0, 1, 0, 3, 4])
    written = list(accept(tree, [7, 9, 0, 9, 5, 2].__getitem__))
    assert (written, tree.path(written), tree.path([])) == ([7, 9, 5, 2], [0, 3, 4, 5], [])


@pytest.mark.parametrize("kv", ["exact", "int4", "kv4-rl"])
@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_logits_and_cache_are_those_of_plain_steps_to_the_last_bit(checkpoint, name, kv, moves):
    model = accel.load(checkpoint(name), kv=kv, recent=3, device="cpu")
    actual, expected = both(model, padded(1, 130, 50), max_new_tokens=90)
    assert logits_error(actual, expected) == 0
    assert len(moves) > 30 and accel.stats(model).target_passes < 30
    ours, theirs = actual[CACHE_KEYWORD], expected[CACHE_KEYWORD]
    for row, length in enumerate(theirs.store.lengths):
        assert (ours.log.read(row, length) == theirs.log.read(row, length)).all()
    last = actual.sequences[:, -1:]
    assert torch.equal(tiny.forward(model, last, ours), tiny.forward(model, last, theirs))


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options_apply_along_the_path(llama, options):
    both(accel.load(llama, device="cpu"), encoded(), **{"eos_token_id": tiny.END} | options)


@pytest.mark.parametrize("name", ["sampling", "minimum length", "penalties"])
def test_picks_for_all_slots_at_once_go_by_depth(llama, as_on_a_gpu, moves, name):
    both(accel.load(llama, device="cpu"), encoded(), **{"eos_token_id": tiny.END} | OPTIONS[name])
    # A penalty reads each slot's history, and so gets chains.
    assert bool(moves) == (name != "penalties")


@pytest.mark.parametrize("kind", zoo.FAMILIES)
@pytest.mark.slow
def test_every_family_takes_trees_or_their_best_paths(tmp_path, kind, moves):
    model = accel.load(tiny.save(zoo.model(kind), tmp_path), device="cpu")
    assert logits_error(*both(model, padded(40, 9), max_new_tokens=40)) < 1e-4
    anatomy = model._accel.anatomy
    assert bool(moves) == (anatomy.follows_positions and not anatomy.recurrent)


@pytest.mark.parametrize("policy", ["key-norm", "kvpop-delayed", "snapkv"])
def test_eviction_scores_the_accepted_path(checkpoint, policy, moves):
    sizes = {"kv_budget": 64, "recent": 16, "sinks": 6}
    source = checkpoint("qwen2")
    model = (
        evicting(source, policy, **sizes)
        if policy != "snapkv"
        else accel.load(source, evict=policy, **sizes)
    )
    actual, expected = both(model, padded(2, 150), max_new_tokens=200)
    assert logits_error(actual, expected) < 1e-5
    assert moves and actual[CACHE_KEYWORD].evicting.held.max() < 130


@pytest.mark.parametrize("options", [{}, {"kv": "int4", "recent": 2}])
def test_the_scan_starts_within_a_tree(checkpoint, options, moves):
    model = scanning(checkpoint("qwen2"), **options)
    actual, expected = both(model, padded(290, 400), max_new_tokens=70)
    assert logits_error(actual, expected) < 1e-5
    assert moves and not actual[CACHE_KEYWORD].store.is_dense


@pytest.mark.parametrize("count", range(3, 9))
def test_a_streamer_that_raises_leaves_no_other_branch_in_the_cache(llama, count):
    class Streamer:
        pieces = 0

        def put(self, tokens):
            self.pieces += 1
            if self.pieces == count:
                raise KeyboardInterrupt

    model, inputs = accel.load(llama, device="cpu"), encoded(PROMPTS[:1])
    expected, cache = generated(model, inputs, **RECORDS), accel.new_cache(model)
    draft_with(model, Decoys(expected.sequences.tolist()))
    with pytest.raises(KeyboardInterrupt):
        generated(model, inputs, streamer=Streamer(), **{CACHE_KEYWORD: cache})
    length = inputs["input_ids"].shape[1] + count - 2
    assert cache.store.lengths == [length]
    logits = tiny.forward(model, expected.sequences[:, length : length + 1], cache)
    assert torch.equal(logits[:, 0], expected.logits[count - 1])


@pytest.mark.slow
def test_graphs_verify_trees_with_one_wait(llama, watched, moves):
    inputs, options = encoded(PROMPTS[::2]), {"max_new_tokens": 12, "eos_token_id": None}
    with native.use_backend(native.REFERENCE):
        expected = generated(tiny.plain(llama), inputs, **options)
    with Card() as card:
        decoys = Decoys(oracle_for(expected, inputs).answers)
        model, rounds = draft_with(accel.load(llama, dtype="float32"), decoys), watched(card)
        for _ in range(2):
            assert generated(model, on_gpu(inputs), **options).tolist() == expected.tolist()
    assert_one_wait(rounds)
    assert moves and accel.stats(model).graph_passes == accel.stats(model).target_passes - 1
