"""`DocumentMemory`."""

import copy
import random

import pytest
import torch

import accel
from accel.data.chunks import Index, chunks_of
from accel.data.framing import encode_document, frame
from accel.hf.cache import CACHE_KEYWORD
from kvcache.documents.readings import readings_of
from tests import tiny
from tests.documents.models import merged, with_random_adapters
from tests.tiny import error, forward

QUESTION = "Where is the zebra?"
FACT = "The zebra is in Oslo."


def text_of(sentences):
    rng = random.Random(0)
    own = [f"Item {rng.randrange(10**6)} is on shelf {n}." for n in range(sentences)]
    return " ".join([*own[: sentences // 2], FACT, *own[sentences // 2 :]])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.save(tiny.model(num_hidden_layers=3, bos_token_id=7), tmp_path_factory.mktemp("m"))


@pytest.fixture(scope="module")
def bundle(source):
    return with_random_adapters(source, source.with_name(f"{source.name}-comem"), "comem")


def remembered(model, folder, sentences=200, **options):
    (memory := accel.DocumentMemory(model, tiny.tokenizer(), folder, **options)).add(
        text_of(sentences)
    )
    return memory


@torch.no_grad()
def by_transformers(plain, recalled, following):
    """The logits of the tokens that follow the chunks, with a split after one layer."""
    tokenizer, body = tiny.tokenizer(), plain.model

    def lowest(ids):
        return plain(torch.tensor([ids]), output_hidden_states=True).hidden_states[1][0]

    start, parts = frame(tokenizer, QUESTION).start, []
    for text in recalled.texts:
        for ids, skipped in readings_of(encode_document(tokenizer, text), 7, True):
            parts.append(lowest(ids)[skipped:].bfloat16().float())
    own = lowest(start + following)
    upper = copy.deepcopy(plain)
    upper.model.layers = body.layers[1:]
    states = torch.cat((own[: len(start)], *parts, own[len(start) :]))
    return upper(inputs_embeds=states[None], use_cache=False).logits[:, -len(following) :]


@pytest.mark.parametrize("is_trained", [False, True])
def test_the_upper_layers_resume_from_the_stored_states(source, bundle, tmp_path, is_trained):
    model = accel.load(bundle if is_trained else source)
    recalled = remembered(model, tmp_path).recall(QUESTION)
    following = torch.cat(
        (recalled.input_ids[:, recalled.cache.get_seq_length() :], tiny.ids(1, 70)), 1
    )
    plain = merged(source, bundle) if is_trained else tiny.plain(source)
    expected = by_transformers(plain, recalled, following[0].tolist())
    logits = [tiny.prefill(model, following[:, :30], recalled.cache)]
    logits += [forward(model, part, recalled.cache) for part in following[:, 30:].split(7, 1)]
    assert error(torch.cat(logits, 1), expected) < 2e-3


def test_a_question_costs_the_same_whatever_is_stored(source, tmp_path):
    model, sizes = accel.load(source), []
    for sentences in (100, 1000):
        memory = remembered(model, tmp_path, sentences)
        read = memory.tokens_read
        recalled = memory.recall(QUESTION)
        assert any(FACT in text for text in recalled.texts) and memory.tokens_read == read
        sizes.append(recalled.cache.nbytes)
    assert read > 20 * model.config.max_position_embeddings and sizes[1] < 1.2 * sizes[0]
    assert remembered(model, tmp_path, 1000).tokens_read == 0


def test_chunks_that_the_folder_dropped_are_read_again(source, tmp_path):
    model = accel.load(source)
    small, large = (remembered(model, tmp_path / str(gb), max_gb=gb) for gb in (1e-4, 1))
    assert small.nbytes <= 1e5 < large.nbytes
    logits = (
        forward(model, torch.tensor([[5, 6]]), x.recall(QUESTION).cache) for x in (small, large)
    )
    assert torch.equal(*logits)


def test_without_a_folder_only_what_is_retrieved_is_read(source, tmp_path):
    model = accel.load(source)
    stored, unstored = remembered(model, tmp_path), remembered(model, None)
    assert unstored.tokens_read == unstored.nbytes == 0
    found = [memory.recall(QUESTION) for memory in (stored, unstored)]
    assert 0 < unstored.tokens_read < found[1].input_ids.shape[1] < stored.tokens_read / 5
    assert torch.equal(*(forward(model, torch.tensor([[5, 6]]), x.cache) for x in found))


def test_a_recalled_cache_serves_drafts_beams_files_and_turns(bundle, tmp_path, verify_everything):
    model = accel.load(bundle, kv="int4", recent=8)
    ids, cache, _ = remembered(model, tmp_path).recall(QUESTION)
    cache.save(tmp_path / "cache")

    def answer(own, ids=ids, cache=None, **options):
        cache = cache or accel.load_cache(own, tmp_path / "cache")
        return own.generate(ids, max_new_tokens=60, **{CACHE_KEYWORD: cache}, **options)

    expected = answer(model, cache=cache)
    assert torch.equal(answer(accel.load(bundle, kv="int4", recent=8, draft="ngram")), expected)
    assert accel.stats(model).new_tokens > 20 and answer(model, num_beams=2).shape[0] == 1
    assert torch.equal(answer(model, expected[:, :-10], cache)[:, : expected.shape[1]], expected)
    with pytest.raises(accel.AccelError, match="that a memory has recalled"):
        cache.crop(20)
    loaded = accel.load_cache(model, tmp_path / "cache")
    with pytest.warns(accel.AccelWarning, match="cannot go back into"):
        answer(model, ids[:, : loaded.get_seq_length()], loaded)
    with pytest.warns(accel.AccelWarning, match="does not begin with all"):
        found = answer(model, ids[:, :50], cache)
    assert torch.equal(found, model.generate(ids[:, :50], max_new_tokens=60))


def test_bad_input_is_named(source, bundle, tmp_path):
    memory = accel.DocumentMemory(accel.load(source), tiny.tokenizer(), tmp_path)
    with pytest.raises(accel.AccelError, match="memory is empty"):
        memory.recall(QUESTION)
    with pytest.raises(accel.AccelError, match="a list of texts"):
        memory.add([tiny.ids(5)])
    memory.add(["", "?!", text_of(200)])
    with pytest.raises(accel.AccelError, match="past the model's context"):
        memory.recall(QUESTION, chunks=30)
    assert len(memory.recall("???", chunks=2, chat=False).texts) == 2
    with pytest.raises(accel.AccelError, match="trained for a split of 1"):
        accel.DocumentMemory(accel.load(bundle), tiny.tokenizer(), tmp_path, split=2)
    for split in (0, 3):
        with pytest.raises(accel.AccelError, match="from 1 to 2"):
            accel.DocumentMemory(accel.load(source), tiny.tokenizer(), tmp_path, split=split)
    with pytest.raises(accel.AccelError, match="not valid Unicode"):
        memory.add("caf\udce9")
    with pytest.raises(accel.AccelError, match="needs the model's tokenizer"):
        accel.DocumentMemory(accel.load(source), None, tmp_path)
    with pytest.raises(accel.AccelError, match="given by its path"):
        accel.DocumentCache(accel.load(source), None)


@pytest.mark.parametrize(
    "text", [text_of(90), "x" * 999, "東京は大きい。" * 99, "a\n" * 700], ids=len
)
def test_chunks_cover_the_text(text):
    pieces, ids = zip(*chunks_of(tiny.tokenizer(), text, 100), strict=True)
    assert "".join(pieces) == text and 50 < max(map(len, ids)) <= 100
    assert "." not in text or all(piece.rstrip().endswith(".") for piece in pieces)


def test_retrieval_ignores_case_and_needs_no_spaces():
    index = Index(["Das ist Müller.", "東京の天気は晴れ", "nothing", "ÉCOLE 42"])
    assert [index.best(x, 1) for x in ("école?", "東京は", "MÜLLER")] == [[3], [1], [0]]


def test_a_special_tokens_name_in_a_document_stays_text():
    assert tiny.END not in encode_document(tiny.tokenizer(), "a <end> b")
