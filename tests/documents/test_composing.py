"""`DocumentCache`, and Attuner's adapters on what it composes."""

import copy
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
import torch

import accel
from accel.hf.cache import CACHE_KEYWORD
from accel.io.document_folder import DocumentFolder, key_of
from accel.io.tensor_files import Contents
from tests import tiny, zoo
from tests.documents.models import joined_by_transformers, merged
from tests.tiny import error, forward, prefill

QUESTION = torch.arange(40, 80)[None]


@pytest.fixture
def parts():
    return [tiny.ids(n) for n in (70, 131, 9, 200)]


def counting(model):
    """The sizes of the model's passes from now on."""
    sizes = []
    model.get_input_embeddings().register_forward_hook(lambda _, x, out: sizes.append(x[0].numel()))
    return sizes


@pytest.mark.parametrize("name", ["llama", "llama3", "qwen3", "qwen3_moe"])
@pytest.mark.parametrize("bos", [None, 7])
def test_parts_stand_where_transformers_would_put_them(tmp_path, parts, name, bos):
    source = tiny.save(tiny.model(name, bos_token_id=bos), tmp_path / "m")
    model, plain, parts[0][0] = accel.load(source), tiny.plain(source), 7
    documents = accel.DocumentCache(model, tmp_path / "d")
    for order in (parts, parts[::-1], [parts[0], parts[3], parts[3]]):
        cache = documents.compose(order)
        assert torch.equal(cache.token_ids[0], torch.cat(order))
        expected = forward(plain, QUESTION, joined_by_transformers(plain, order))
        assert error(forward(model, QUESTION, cache), expected) < 2e-4


@pytest.mark.parametrize(
    "kind", ["mistral", "qwen2", "phi", "cohere", "gpt_neox", "olmo2", "deepseek_v3", "gpt_oss"]
)
def test_with_one_layer_joining_loses_nothing(tmp_path, parts, kind):
    """There, a token's K and V depend on its position alone, however the family turns its keys."""
    one = {"num_hidden_layers": 1}
    if kinds := getattr(zoo.config(kind), "layer_types", None):
        one["layer_types"] = kinds[:1]
    model = accel.load(tiny.save(zoo.model(kind, **one), tmp_path / "m"))
    parts = [part[:50] for part in parts]
    prefill(model, torch.cat(parts)[None], whole := accel.new_cache(model))
    cache = accel.DocumentCache(model, tmp_path / "d").compose(parts)
    assert error(forward(model, QUESTION, cache), forward(model, QUESTION, whole)) < 2e-4


@pytest.mark.parametrize("options", [{"kv": "int8"}, {"kv": "int4", "recent": 8}], ids=str)
def test_moving_keys_adds_little_to_their_rounding(tmp_path, parts, options):
    built = tiny.model("qwen2", num_hidden_layers=1, layer_types=["full_attention"])
    built.model.layers[0].self_attn.k_proj.bias.data[31::32] = 20
    source = tiny.save(built, tmp_path / "m")
    model, ids = accel.load(source, **options), torch.cat(parts)[None]
    expected = tiny.plain(source)(torch.cat((ids, QUESTION), 1)).logits[:, -40:]
    prefill(model, ids, whole := accel.new_cache(model))
    cache = accel.DocumentCache(model, tmp_path / "d").compose(parts)
    joined, read = (error(forward(model, QUESTION, x), expected) for x in (cache, whole))
    assert joined < 1.15 * read + 0.01


@pytest.mark.parametrize(
    "options", [{}, {"kv": "int4"}, {"evict": "window", "recent": 16}], ids=str
)
def test_a_single_part_is_exact(llama, tmp_path, options):
    model, part = accel.load(llama, **options), tiny.ids(400)
    prefill(model, part[None], whole := accel.new_cache(model))
    expected = forward(model, QUESTION, whole)
    for _ in range(2):
        cache = accel.DocumentCache(model, tmp_path).compose([part])
        assert torch.equal(forward(model, QUESTION, cache), expected)


def test_no_order_reads_a_part_again(llama, tmp_path, parts):
    model, calls = accel.load(llama, kv="int4"), []
    first = accel.DocumentCache(model, tmp_path)
    before = forward(model, QUESTION, first.compose(parts, progress=lambda *x: calls.append(x)))
    assert first.tokens_read == 410 and calls[-1] == ("Reading", 410, 410)
    model = accel.load(llama, kv="int4")
    documents, sizes = accel.DocumentCache(model, tmp_path), counting(model)
    caches = [documents.compose(parts[n:] + parts[:n]) for n in range(4)]
    assert not sizes and not documents.tokens_read
    model.generate(
        torch.cat([*parts, QUESTION[0]])[None],
        max_new_tokens=1,
        **{CACHE_KEYWORD: copy.deepcopy(caches[0])},
    )
    assert sizes == [40] and torch.equal(forward(model, QUESTION, caches[0]), before)


def test_other_weights_get_no_stored_part(checkpoint, llama, tmp_path, parts):
    model = accel.load(llama)
    (documents := accel.DocumentCache(model, tmp_path)).compose(parts)
    model.load_state_dict(tiny.model(seed=1).state_dict())
    plain = tiny.plain(checkpoint("llama", 1))
    expected = forward(plain, QUESTION, joined_by_transformers(plain, parts))
    assert error(forward(model, QUESTION, documents.compose(parts)), expected) < 2e-4


def test_the_least_recently_used_go_and_other_files_stay(llama, tmp_path):
    model, (a, b, c) = accel.load(llama), tiny.ids(3, 100)
    (sized := accel.DocumentCache(model, tmp_path / "one")).compose([a])
    (mine := tmp_path / "model.safetensors").write_bytes(bytes(1 << 20))
    documents = accel.DocumentCache(model, tmp_path, max_gb=(limit := 2.2 * sized.nbytes) / 1e9)
    for part in (a, b, a, c, a):
        documents.compose([part])
        assert documents.nbytes <= limit
    assert documents.tokens_read == 300
    documents.compose([b])
    assert documents.tokens_read == 400 and mine.exists()
    assert all(path.stat().st_mode & 0o077 == 0 for path in (tmp_path / "one").rglob("*"))
    assert (tmp_path / "one").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("max_gb", [1, 2e-3])
def test_a_folder_of_many_files_is_not_listed_for_each(tmp_path, monkeypatch, max_gb):
    folder, chunk = DocumentFolder(tmp_path, max_gb), Contents({}, {"states": torch.zeros(1000)})
    for number in range(500):
        folder.put(key_of(number), chunk)
    listed, sizes = Mock(wraps=os.scandir), []
    monkeypatch.setattr(os, "scandir", listed)
    for number in range(500, 600):
        folder.put(key_of(number), chunk)
        sizes.append(sum(path.stat().st_size for path in tmp_path.iterdir()))
    assert 10 < sum(str(x.args[0]) == str(tmp_path) for x in listed.call_args_list) <= 60
    assert min(sizes) > 1.97e6 and max(sizes) <= max_gb * 1e9
    assert folder.use(key_of(599)) and folder.use(key_of(0)) == (max_gb == 1)


def test_a_folder_that_is_too_small_or_damaged_costs_only_time(llama, tmp_path, parts):
    model = accel.load(llama)
    expected = forward(model, QUESTION, accel.DocumentCache(model, tmp_path).compose(parts))
    for path in tmp_path.iterdir():
        os.truncate(path, 500)
    with pytest.warns(accel.AccelWarning, match="so its text is read again"):
        cache = accel.DocumentCache(model, tmp_path).compose(parts)
    assert torch.equal(forward(model, QUESTION, cache), expected)
    with pytest.warns(accel.AccelWarning, match="passes the folder's limit"):
        cache = accel.DocumentCache(model, tmp_path / "small", max_gb=1e-6).compose(parts)
    assert torch.equal(forward(model, QUESTION, cache), expected)


_SHARING = """
import random, sys, warnings, torch, accel
warnings.simplefilter("error", accel.AccelWarning)
model, rng = accel.load(sys.argv[1]), random.Random(sys.argv[3])
parts = list(torch.arange(240).view(6, 40))
shared = accel.DocumentCache(model, sys.argv[2], max_gb=3e-4)
own = accel.DocumentCache(model, sys.argv[2] + sys.argv[3])
for _ in range(40):
    order = rng.sample(parts, 3)
    logits = [model(parts[0][None], past_key_values=x.compose(order)).logits for x in (shared, own)]
    assert torch.equal(*logits)
assert own.tokens_read == 240 < shared.tokens_read
"""


@pytest.mark.slow
def test_processes_share_a_folder_that_keeps_dropping_parts(llama, tmp_path):
    script = _SHARING.replace("past_key_values", CACHE_KEYWORD)
    runs = [
        subprocess.Popen([sys.executable, "-c", script, llama, tmp_path / "d", name])
        for name in "ab"
    ]
    assert [run.wait(600) for run in runs] == [0, 0]
    assert sum(path.stat().st_size for path in (tmp_path / "d").iterdir()) <= 3e5


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "no tokens"),
        (torch.ones(2, 3).long(), "must be a list"),
        (["some text"], "part 1 must be token ids, not a str"),
        ([torch.ones(3).long(), torch.ones(1, 3).long()], r"part 2 must be a 1-D .* \[1, 3\]"),
        ([torch.ones(3)], "not float32"),
        ([torch.tensor([300])], "has the id 300"),
        ([torch.ones(600).long()] * 2, "past the model's context"),
    ],
)
def test_bad_parts_are_named(llama, tmp_path, given, message):
    with pytest.raises(accel.AccelError, match=message):
        accel.DocumentCache(accel.load(llama), tmp_path).compose(given)
    assert not [*tmp_path.iterdir()]


def test_what_cannot_be_moved_is_refused_but_can_start(checkpoint, llama, tmp_path, parts):
    refused = {
        "from RoPE alone": accel.load(checkpoint("gpt2")),
        "eviction": accel.load(llama, evict="window"),
        "hybrid": accel.load(tiny.save(zoo.model("qwen3_5_text"), tmp_path / "m")),
    }
    for message, model in refused.items():
        documents = accel.DocumentCache(model, tmp_path / "d")
        with pytest.raises(accel.AccelError, match=message):
            documents.compose(parts[:2])
        assert documents.compose(parts[:1]).get_seq_length() == 70


def test_a_position_that_rope_does_not_explain_is_found(llama, tmp_path, parts):
    model = accel.load(llama)

    def add_positions(layer, given, keywords):
        return (given[0] + keywords["position_ids"][..., None].sin(), *given[1:]), keywords

    model.model.layers[0].register_forward_pre_hook(add_positions, with_kwargs=True)
    with pytest.raises(accel.AccelError, match="from RoPE alone"):
        accel.DocumentCache(model, tmp_path).compose(parts)


@pytest.mark.filterwarnings("ignore:running on the")
def test_attuner_changes_only_the_queries_in_and_after_joined_parts(
    llama, attuned, tmp_path, parts, backend
):
    model, plain = accel.load(attuned), tiny.plain(llama)
    documents = accel.DocumentCache(model, tmp_path)
    joined = joined_by_transformers(plain, parts, merged(llama, attuned, is_reading=True))
    expected = forward(merged(llama, attuned), QUESTION, joined)
    # The plain model's documents in the same folder must not serve.
    accel.DocumentCache(accel.load(llama), tmp_path).compose(parts)
    assert error(forward(plain, QUESTION, joined_by_transformers(plain, parts)), expected) > 0.05
    for run in (prefill, forward):
        cache = documents.compose(parts)
        logits = torch.cat([run(model, half, cache) for half in QUESTION.chunk(2, 1)], 1)
        assert error(logits, expected) < 2e-4
    ids = torch.cat((parts[0][None], QUESTION), 1)
    cache.crop(70)
    for own in (cache, documents.compose(parts[:1])):
        assert error(forward(model, QUESTION, own), plain(ids).logits[:, 70:]) < 2e-5
    assert error(model(ids).logits, plain(ids).logits) < 2e-5


def test_a_composed_cache_keeps_its_adapters(llama, attuned, tmp_path, parts, verify_everything):
    model, drafting = accel.load(attuned, kv="int4"), accel.load(attuned, kv="int4", draft="ngram")
    (cache := accel.DocumentCache(model, tmp_path).compose(parts)).save(tmp_path / "cache")
    ids = torch.cat([*parts, parts[1][:20]])[None]
    caches = (
        (model, copy.deepcopy(cache)),
        (drafting, accel.load_cache(drafting, tmp_path / "cache")),
    )
    assert torch.equal(
        *(m.generate(ids, max_new_tokens=40, **{CACHE_KEYWORD: x}) for m, x in caches)
    )
    bare = accel.load(attuned, kv="int4", documents="none")
    with pytest.raises(accel.AccelError, match="adapters"):
        accel.load_cache(bare, tmp_path / "cache")
    with pytest.raises(accel.AccelError, match="adapters"):
        forward(bare, QUESTION, cache)


@pytest.mark.parametrize("shared", [0, 71, 409])
def test_another_prompt_gets_neither_joined_tokens_nor_adapters(attuned, tmp_path, parts, shared):
    model, other = accel.load(attuned), torch.cat((torch.cat(parts)[:shared], QUESTION[0]))[None]
    cache = accel.DocumentCache(model, tmp_path).compose(parts)
    with pytest.warns(accel.AccelWarning, match="does not begin with all"):
        answers = model.generate(other, max_new_tokens=9, **{CACHE_KEYWORD: cache})
    assert cache.composition is None
    assert torch.equal(answers, model.generate(other, max_new_tokens=9))


def test_a_bundles_adapters_hinder_only_what_needs_them(attuned, tmp_path, parts):
    model = accel.load(attuned, evict="window")
    documents = accel.DocumentCache(model, tmp_path)
    assert documents.compose(parts[:1]).get_seq_length() == 70
    with pytest.raises(accel.AccelError, match="eviction"):
        documents.compose(parts)
