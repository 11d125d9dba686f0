"""`draft="ngram"`: its operators, its table, and what one request may know of another."""

import json
import random
from array import array
from pathlib import Path

import numpy as np
import pytest
import torch

import accel
from accel.compression.examples import ANSWER_TOKENS
from accel.compression.parts import describe, open_bundle
from accel.compression.stages.draft import DraftPart
from accel.hf.model import runtime_of
from accel.io.bundle import save_tensors
from drafters.base import Pick, Request
from drafters.control.estimates import Estimates
from drafters.ngram import counts, entries, table
from drafters.ngram.counts import OWN, SHARED, TEXT, Counts
from drafters.sources import ngram
from drafters.sources.ngram import Ngrams
from drafters.verify import Sampler, Tree
from quant import native
from tests import tiny
from tests.drafting.scripted import best_path
from tests.drafting.test_speculation import encoded, generated

FIXTURE = Path(__file__).parents[1] / "fixtures/v1/ngram-table.json"


def proposal(context, source=None, row=0, pick=None):
    return (source or Ngrams()).propose({row: Request(context, 8, pick)})[row]


def sure_of(tokens):
    """Logits `[n, vocabulary]`."""
    return 20 * torch.nn.functional.one_hot(torch.tensor(tokens), tiny.VOCABULARY).float()


def table_of(text):
    tokens = torch.tensor(text)
    logits, ids = sure_of(text[1:]).topk(8)
    return table.build(*table.rows_of(tokens, ids, logits))


def test_every_backend_matches_the_reference(native_backend):
    """The hash tables are small, so entries replace each other."""
    text = np.random.default_rng(0).integers(5, size=400)
    contexts, logits = entries.contexts_in(text), 3 * torch.randn(400, 50)
    cells, stored = counts.digest(logits).numpy(), table_of(text.tolist())

    def run():
        own, shared = counts.new_entries(8192), counts.new_entries(1 << 16)
        known = Counts(own, shared, stored)
        for kind in (TEXT, OWN, SHARED):
            known.add(kind, array("i", contexts.ravel().tolist()), cells)
        return own, shared, [dict(known.predict(context)) for context in contexts[::7].tolist()]

    *held, predictions = run()
    with native.use_backend(native.REFERENCE):
        *expected_held, expected = run()
        assert abs(counts.digest(logits).numpy() - cells).max() <= 1
    assert all(map(np.array_equal, held, expected_held))
    for own, other in zip(predictions, expected, strict=True):
        assert sorted(own.values()) == pytest.approx(sorted(other.values()), rel=1e-4)
        assert max(own, key=own.get) == max(other, key=other.get)


@pytest.mark.parametrize("fill", [torch.nan, -torch.inf])
def test_logits_without_a_best_token_teach_nothing(backend, fill):
    assert not counts.digest(torch.full((2, 9), fill)).any()


def test_it_offers_each_continuation_by_how_often_it_came():
    (first, often), (second, seldom) = proposal([*b"ab1 ab2 cab1 dab1 eab"]).children(())[:2]
    assert (first, second) == tuple(b"12") and often > 2 * seldom


def test_it_goes_on_after_a_changed_token():
    assert best_path(proposal([*b"pay 7 euros; pay 9"]), 6).tokens == [*b" euros"]


def test_it_learns_from_rejected_slots():
    source, context = Ngrams(), [1, 2]
    proposal(context, source)
    digests = source.digest(sure_of([3, 51, 61, 52])).numpy()
    source.recycle(0, context, Tree([50, 60, 51], [0, 0, 1]), digests)
    assert best_path(proposal([1, 2, 3, 50], source), 2).tokens == [51, 52]
    assert best_path(proposal([1, 2, 3, 50, 60], source), 1).tokens == [61]


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_request_shapes_another_only_if_they_share(is_shared):
    source = Ngrams(shared=ngram.shared_entries() if is_shared else None)
    proposal([5, 6], source)
    source.recycle(0, [5, 6], Tree(), source.digest(sure_of([77])).numpy())
    assert bool(proposal([5, 6], source, row=1).children(())) == is_shared
    source.forget(0)
    assert bool(proposal([5, 6], source).children(())) == is_shared


def test_a_request_holds_the_same_bytes_and_reads_only_the_end_of_a_long_prompt():
    text, source = random.Random(0).choices(range(1000, 50_000), k=320_000), Ngrams()
    text[:4], text[-400:-396], text[-2:] = [1, 2, 3, 3], [1, 2, 4, 4], [1, 2]
    assert [token for token, _ in proposal(text, source).children(())] == [4]
    assert source._rows[0].counts._stores[OWN].nbytes == ngram.REQUEST_BYTES


def test_under_sampling_it_prefers_what_the_noise_does():
    text, sampler, hits = [*b"wa1.xa2,ya2;va1:za"], Sampler(400, is_greedy=False), 0
    scores = torch.full((tiny.VOCABULARY,), -torch.inf).index_fill(0, torch.tensor([*b"12"]), 0)
    for row in range(400):
        token = sampler.pick(row, 0, scores)
        children = proposal(text, pick=Pick(sampler, row, 0, 1.0)).children(())
        hits += max(children, key=lambda child: child[1])[0] == token
    assert hits > 280


def test_a_table_drafts_what_the_request_has_never_said():
    source = Ngrams(table_of([*b"the quick brown fox"]))
    assert best_path(proposal([*b"qu"], source), 9).tokens == [*b"ick brown"]


def test_a_table_that_is_too_large_keeps_the_frequent_contexts():
    text = [*random.Random(0).choices(range(10, 290), k=3000), *[1, 2, 3] * 30]
    logits, ids = sure_of(text[1:]).topk(8)
    small = table.build(*table.rows_of(torch.tensor(text), ids, logits), most_bytes=3200)
    assert small.nbytes == 3200
    assert best_path(proposal([2], Ngrams(small)), 4).tokens == [3, 1, 2, 3]


def test_a_stored_table_is_read_as_it_was(backend):
    stored = json.loads(FIXTURE.read_text())
    rows = torch.tensor([[*bytes.fromhex(entry)] for entry in stored["entries"]], dtype=torch.uint8)
    source = Ngrams(table.entries_in(rows))
    for row, (context, token) in enumerate(stored["likeliest"]):
        assert best_path(proposal(context, source, row), 1).tokens == [token]


@pytest.fixture(scope="module")
def bundle(llama, tmp_path_factory):
    """A random model has few habits, so it takes much text to learn them."""
    folder = tmp_path_factory.mktemp("ngram") / "b"
    return accel.compress(llama, folder, draft="ngram", draft_tokens=40_000)


def accepted(model, inputs, **options):
    runtime_of(model).estimates = Estimates(ignores_cost=True)
    return generated(model, inputs, **options), accel.stats(model).accepted_tokens


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 8}])
def test_a_bundles_table_saves_passes_and_changes_no_token(llama, bundle, options):
    inputs = encoded(["user: What is a tide?\nassistant:", "user: Why?\nassistant:"])
    ids, without = accepted(accel.load(llama, draft="ngram"), inputs, **options)
    assert torch.equal(ids, generated(tiny.plain(llama), inputs, **options))
    for draft in (None, "auto"):
        model = accel.load(bundle, draft=draft)
        same, count = accepted(model, inputs, **options)
        assert torch.equal(same, ids) and count > without
        assert runtime_of(model).parts.kv.settings.is_exact


@pytest.mark.parametrize("memory", [None, "request"])
def test_python_remembers_earlier_answers_unless_told_not_to(llama, memory):
    model, inputs = accel.load(llama, draft="ngram", draft_memory=memory), encoded(["Hi"])
    first, second = (accepted(model, inputs)[1] for _ in range(2))
    assert second > first + 10 if memory is None else second == first


@pytest.mark.parametrize("has_model", [False, True])
def test_the_table_is_saved_with_the_model(bundle, tmp_path, has_model):
    small = tiny.save(tiny.model(num_hidden_layers=1), tmp_path / "small") if has_model else None
    accel.load(bundle, draft=small).save_pretrained(folder := tmp_path / "saved")
    saved = describe(open_bundle(folder))
    assert (saved["draft"], saved["ngrams"]) == ("ngram", describe(open_bundle(bundle))["ngrams"])


def test_the_report_says_how_much_of_the_text_was_the_users(llama, tmp_path):
    (data := tmp_path / "asked.json").write_text('[{"prompt": "Why?"}]')
    folder = accel.compress(llama, tmp_path / "b", draft="ngram", data=data, draft_tokens=900)
    report = dict(DraftPart.report(described := describe(open_bundle(folder))))
    assert 0 < (given := described["ngrams"]["text"]["data_tokens"]) <= ANSWER_TOKENS
    assert report["Table's text"] == f"900 tokens, {given} of them from asked.json"


def test_a_table_of_the_users_text_is_private(llama, tmp_path):
    (data := tmp_path / "notes.txt").write_text(" ".join(map(str, range(900))))
    folder = accel.compress(llama, tmp_path / "b", draft="ngram", data=data, draft_tokens=1500)
    text = describe(open_bundle(folder))["ngrams"]["text"]
    assert (text["source"], text["tokens"], text["data_tokens"]) == ("notes.txt", 1500, 1500)
    assert not any(path.stat().st_mode & 0o077 for path in folder.iterdir())


def test_a_packed_checkpoints_card_says_that_its_table_holds_given_text(llama, tmp_path):
    (data := tmp_path / "notes.txt").write_text(" ".join(map(str, range(900))))
    options = {"weights": "int8", "calibration_tokens": 0, "draft_tokens": 500, "data": data}
    folder = accel.compress(llama, tmp_path / "b", draft="ngram", **options)
    assert "phrases can be read" in (folder / "README.md").read_text()
    assert "notes" not in (folder / "accel.json").read_text()
    assert runtime_of(accel.load(folder)).parts.draft.table is not None


def test_time_ends_the_text(llama, tmp_path):
    folder = accel.compress(llama, tmp_path, draft="ngram", draft_minutes=1e-6, draft_tokens=10**6)
    assert 0 < describe(open_bundle(folder))["ngrams"]["text"]["tokens"] <= 64


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft_minutes": 2}, "applies to draft='ngram'"),
        ({"draft": "lookup"}, "choose from ngram"),
    ],
)
def test_options_that_do_not_apply_are_refused(llama, tmp_path, options, message):
    with pytest.raises(accel.AccelError, match=message):
        accel.compress(llama, tmp_path, **options)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (torch.zeros(3, 31, dtype=torch.uint8), "32-byte entries"),
        (torch.full((3, 32), 7, dtype=torch.uint8), "outside the vocabulary of 300"),
    ],
)
def test_a_damaged_table_is_refused(llama, tmp_path, stored, message):
    folder = accel.compress(llama, tmp_path, draft="ngram", draft_tokens=10)
    manifest = json.loads((folder / "accel.json").read_text())
    (file := folder / "accel.draft.safetensors").unlink()
    manifest["parts"]["draft"]["sha256"] = save_tensors(file, {"ngrams": stored})
    (folder / "accel.json").write_text(json.dumps(manifest))
    with pytest.raises(accel.AccelError, match=message):
        accel.load(folder)
