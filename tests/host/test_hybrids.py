"""Recurrent layers follow their sequences through batches, beams, drafts and kept caches."""

import copy

import pytest
import torch

import accel
from accel.hf.cache import CACHE_KEYWORD
from tests import tiny, zoo
from tests.drafting.scripted import draft_with
from tests.drafting.test_speculation import encoded, generated, oracle_for, uneven
from tests.tiny import error, forward


@pytest.fixture(scope="module", params=["qwen3_5_text", "jamba"])
def pair(request, tmp_path_factory):
    """Jamba's stock layer uses its state only for single tokens."""
    folder = tiny.save(zoo.model(request.param), tmp_path_factory.mktemp("hybrid"))
    return accel.load(folder, device="cpu"), tiny.plain(folder)


@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True}, {"stop_strings": list("aeiou"), "tokenizer": tiny.tokenizer()}],
)
def test_rows_that_accept_unevenly_get_the_same_tokens(pair, options, verify_everything):
    model, inputs = copy.deepcopy(pair[0]), encoded()
    expected = generated(
        draft_with(model, type("Mute", (), {"propose": lambda *_: {}})()), inputs, **options
    )
    if not options.get("do_sample"):
        assert torch.equal(expected, generated(pair[1], inputs, **options))
    draft_with(model, oracle_for(expected, inputs, 7, wrong=uneven))
    assert torch.equal(generated(model, inputs, **options), expected)
    assert accel.stats(model).accepted_tokens


def test_beams_equal_transformers(pair):
    assert torch.equal(*(generated(m, encoded(), num_beams=3, max_new_tokens=12) for m in pair))


def test_a_crop_undoes_the_last_block_and_no_more(pair):
    (model, plain), ids, cache = pair, tiny.ids(2, 60), accel.new_cache(pair[0])
    forward(model, ids[:, :40], cache)
    forward(model, torch.cat((ids[:, 40:45], tiny.ids(2, 6)), 1), cache)
    with pytest.raises(accel.AccelError, match="recurrent layer undoes only its last block"):
        cache.crop(-12)
    cache.crop(-6)
    assert error(forward(model, ids[:, 45:], cache), plain(ids).logits[:, 45:]) < 2e-5


def test_a_kept_cache_is_continued_or_read_again(pair):
    (model, plain), cache = pair, accel.new_cache(pair[0])
    options = {"max_new_tokens": 8, "eos_token_id": None}
    ids = model.generate(tiny.ids(1, 50), **{CACHE_KEYWORD: cache}, **options)
    ids = torch.cat((ids, tiny.ids(1, 5)), 1)
    assert torch.equal(
        model.generate(ids, **{CACHE_KEYWORD: cache}, **options), plain.generate(ids, **options)
    )
    with pytest.warns(accel.AccelWarning, match="whole prompt is read again"):
        again = model.generate(ids[:, :30], **{CACHE_KEYWORD: cache}, **options)
    assert torch.equal(again, plain.generate(ids[:, :30], **options))


def test_a_pass_that_fails_leaves_the_states_as_they_were(pair):
    (model, plain), ids, cache = pair, tiny.ids(1, 30), accel.new_cache(pair[0])
    forward(model, ids[:, :20], cache)
    with (
        model.model.layers[-1].register_forward_hook(lambda *_: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        forward(model, ids[:, 20:21], cache)
    assert error(forward(model, ids[:, 20:], cache), plain(ids).logits[:, 20:]) < 2e-5


def test_the_states_count_as_bytes_held(pair):
    cache = accel.new_cache(pair[0])
    tiny.prefill(pair[0], tiny.ids(3, 40), cache)
    assert cache.nbytes - cache.store.nbytes == 3 * cache.identity.model_spec.state_bytes > 0
