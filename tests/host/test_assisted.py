"""Transformers' own assisted decoding, with our models as target and as assistant."""

import pytest
import torch
import transformers

import accel
from accel.hf.cache import CACHE_KEYWORD
from tests import tiny
from tests.host.test_kept_cache import filled, generated, joined, tokens_read
from tests.host.test_scoring import LOSSY


def eager(assistant, tokens=12):
    """It drafts as many tokens as it may, however unsure it is."""
    assistant.generation_config.update(
        num_assistant_tokens=tokens, assistant_confidence_threshold=0.0
    )
    return assistant


VARIANTS = {
    "lookup": lambda source: {"prompt_lookup_num_tokens": 40},
    "stock assistant": lambda source: {"assistant_model": eager(tiny.plain(source), 40)},
    "our assistant": lambda source: {"assistant_model": eager(accel.load(source, device="cpu"))},
    "early exit": lambda source: {"assistant_early_exit": 1},
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", ["llama", "gemma3", "gpt2"])
@pytest.mark.slow
def test_later_turns_give_the_tokens_of_plain_decoding(checkpoint, name, variant):
    source, ids = checkpoint(name), tiny.ids(1, 90) % 7
    model, plain, options = (
        accel.load(source, device="cpu"),
        tiny.plain(source),
        VARIANTS[variant](source),
    )
    cache = accel.new_cache(model)
    for _ in range(3):
        actual = generated(model, ids, cache, max_new_tokens=50, **options)
        assert torch.equal(actual, generated(plain, ids, max_new_tokens=50))
        assert cache.get_seq_length() == actual.shape[1] - 1
        ids = joined(actual[:, :-5], ids[:, :20])


def test_a_later_turn_reads_only_its_new_tokens(llama):
    model = accel.load(llama, kv="int8", device="cpu")
    cache, turn = filled(model, tiny.ids(1, 90))
    with tokens_read(model) as counts:
        generated(model, joined(turn, tiny.ids(1, 40)), cache, prompt_lookup_num_tokens=3)
    assert counts[0] == 41


@pytest.mark.parametrize("variant", ["lookup", "stock assistant"])
@pytest.mark.parametrize("options", LOSSY.values(), ids=LOSSY)
@pytest.mark.slow
def test_drafts_change_no_token_of_a_lossy_target(llama, options, variant):
    model, ids = accel.load(llama, device="cpu", **options), tiny.ids(1, 100).repeat(1, 2)
    expected = generated(model, ids, max_new_tokens=90)
    assert torch.equal(
        generated(model, ids, max_new_tokens=90, **VARIANTS[variant](llama)), expected
    )


@pytest.mark.parametrize("options", [*LOSSY.values(), {"draft": "lookup"}], ids=[*LOSSY, "drafts"])
@pytest.mark.slow
def test_an_assistant_may_have_any_settings(checkpoint, options):
    source, ids = checkpoint("gemma3"), tiny.ids(1, 200)
    plain, assistant = tiny.plain(source), eager(accel.load(source, device="cpu", **options), 110)
    expected = generated(plain, ids, max_new_tokens=120)
    assert torch.equal(
        generated(plain, ids, max_new_tokens=120, assistant_model=assistant), expected
    )


def test_sampling_and_its_records_are_transformers_own(llama, checkpoint):
    options = {"do_sample": True, "return_dict_in_generate": True, "output_hidden_states": True}
    options["assistant_model"] = eager(tiny.plain(checkpoint("llama", 1)), 4)
    ids, models = tiny.ids(1, 60), (accel.load(llama, device="cpu"), tiny.plain(llama))
    ours, theirs = (generated(model, ids, **options) for model in models)
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.hidden_states, theirs.hidden_states, atol=2e-4, rtol=0)
    with pytest.raises(accel.AccelError, match="output_hidden_states only with an empty cache"):
        generated(models[0], ours.sequences, ours[CACHE_KEYWORD], **options)


def test_an_assistant_may_have_another_tokenizer(llama, tmp_path):
    source = tiny.save(tiny.model(seed=1, vocab_size=tiny.VOCABULARY + 20), tmp_path)
    tokenizers = {"tokenizer": tiny.tokenizer(), "assistant_tokenizer": tiny.tokenizer()}
    tokenizers["assistant_tokenizer"].add_tokens([f"<more {n}>" for n in range(20)])
    options = tokenizers | {"do_sample": False, "suppress_tokens": list(range(94, 300))}
    ids = tiny.tokenizer()("Some text to go on from. " * 3, return_tensors="pt").input_ids
    model, assistant = accel.load(llama, device="cpu"), accel.load(source, device="cpu")
    cache = accel.new_cache(model)
    for own in (tiny.plain(source), assistant):
        expected = generated(model, ids, suppress_tokens=options["suppress_tokens"])
        ids = generated(model, ids, cache, assistant_model=eager(own, 4), **options)
        assert torch.equal(ids, expected)
    options["do_sample"] = True
    with pytest.raises(accel.AccelError, match="another tokenizer while do_sample"):
        generated(model, ids, assistant_model=assistant, **options)
    options["assistant_model"] = tiny.plain(source)
    # Transformers rebuilds the assistant's head in the first call, which draws random numbers.
    _, expected = (generated(tiny.plain(llama), ids, **options) for _ in range(2))
    assert torch.equal(generated(model, ids, cache, **options), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_mtp": True}, "use_mtp"),
        ({"prompt_lookup_num_tokens": 2, "speculation_type": "dflash"}, "speculation_type"),
        ({"assistant_early_exit": 1}, "assistant_early_exit does not go with evict"),
        ({"prompt_lookup_num_tokens": 2, "use_cache": False}, "use_cache=False"),
        ({"prompt_lookup_num_tokens": 2, "attention_mask": torch.ones(1, 30)}, "whole text"),
    ],
)
def test_the_other_backends_are_refused_by_name(llama, options, message):
    if not options.keys() <= {"attention_mask", *vars(transformers.GenerationConfig())}:
        pytest.skip("this version of transformers lacks the variant")
    with pytest.raises(accel.AccelError, match=message):
        generated(accel.load(llama, evict="window", device="cpu"), tiny.ids(1, 20), **options)
