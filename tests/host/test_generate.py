"""`generate` as people use it, against transformers' own result."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import accel
from accel.hf.cache import CACHE_KEYWORD
from quant import native
from tests import tiny
from tests.tiny import decoded_logits, error, forward, prefill

TOKENIZER = tiny.tokenizer()
PROMPTS = ["A short one.", "A much longer prompt, which runs past one page of tokens. " * 2]


@pytest.fixture(scope="module")
def plain(llama):
    return tiny.plain(llama)


@pytest.fixture(scope="module")
def exact(llama):
    return accel.load(llama, device="cpu")


@pytest.fixture(scope="module")
def packed(llama):
    return accel.load(llama, kv="int4", recent=4, device="cpu")


def generated(model, prompts=PROMPTS, **options):
    inputs = TOKENIZER(prompts, return_tensors="pt", padding=True, padding_side="left")
    torch.manual_seed(0)
    return model.generate(**inputs, **{"max_new_tokens": 30} | options)


def no_even_tokens(ids, scores):
    return scores.index_fill(1, torch.arange(0, tiny.VOCABULARY, 2), -torch.inf)


FEATURES = {
    "sampling": {"do_sample": True, "temperature": 0.8, "top_p": 0.9, "num_return_sequences": 3},
    "penalties": {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 9},
    "processor": {"logits_processor": [no_even_tokens]},
    "grammar": {"prefix_allowed_tokens_fn": lambda row, ids: [3 + row, 50, 90]},
    "beams": {"num_beams": 4, "num_return_sequences": 2},
    "sampled beams": {"num_beams": 3, "do_sample": True},
    "chunked prefill": {"prefill_chunk_size": 50},
    "no cache": {"use_cache": False},
    "prompt lookup": {"prompts": PROMPTS[1:], "prompt_lookup_num_tokens": 4},
    "guidance": {"prompts": PROMPTS[1:], "guidance_scale": 1.5},
}


@pytest.mark.parametrize("options", FEATURES.values(), ids=FEATURES)
def test_features_give_transformers_tokens(exact, plain, options):
    assert torch.equal(generated(exact, **options), generated(plain, **options))


def test_stop_strings_end_the_answer(exact):
    options = {"prompts": PROMPTS[:1], "prefix_allowed_tokens_fn": lambda *_: range(32, 58)}
    whole = TOKENIZER.decode(generated(exact, **options)[0])
    stop = whole[-12:-10]
    cut = TOKENIZER.decode(generated(exact, **options, stop_strings=stop, tokenizer=TOKENIZER)[0])
    assert cut == whole[: whole.index(stop) + 2]


def test_a_streamer_gets_the_answer_from_another_thread(packed):
    streamer = transformers.TextIteratorStreamer(TOKENIZER, timeout=60)
    options = {"prompts": PROMPTS[:1], "prefix_allowed_tokens_fn": lambda *_: range(32, 58)}
    with ThreadPoolExecutor() as pool:
        job = pool.submit(generated, packed, streamer=streamer, **options)
        assert "".join(streamer) == TOKENIZER.decode(job.result()[0])


def test_threads_can_share_a_model(packed):
    prompts = [[f"{n}" + PROMPTS[1] * n] for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda own: generated(packed, own), prompts))
    assert all(map(torch.equal, together, [generated(packed, own) for own in prompts]))


def test_the_text_generation_pipeline_works(exact, plain):
    ours, theirs = (
        transformers.pipeline("text-generation", model, tokenizer=tiny.tokenizer(), device="cpu")(
            PROMPTS, max_new_tokens=10, do_sample=False, batch_size=2
        )
        for model in (exact, plain)
    )
    assert ours == theirs


def test_embeddings_serve_as_a_prompt(exact, plain):
    embeddings = exact.get_input_embeddings()(tiny.ids(1, 40))
    ours, theirs = (m.generate(inputs_embeds=embeddings, max_new_tokens=9) for m in (exact, plain))
    assert torch.equal(ours, theirs)
    assert accel.stats(exact).new_tokens == 9


def test_embeddings_may_have_the_checkpoints_dtype(exact, plain):
    embeddings = torch.randn(1, 40, 72).bfloat16()
    expected = plain.generate(inputs_embeds=embeddings.float(), max_new_tokens=9)
    assert torch.equal(exact.generate(inputs_embeds=embeddings, max_new_tokens=9), expected)


@pytest.mark.parametrize("pad", [tiny.PAD, 7])
def test_padded_rows_match_their_solo_runs_and_pads_are_not_stored(packed, pad):
    rows = [tiny.ids(20), tiny.ids(200)]
    ids = torch.stack([torch.cat((torch.full((200 - len(row),), pad), row)) for row in rows])
    mask = (torch.arange(200) >= torch.tensor([[180], [0]])).long()
    options = {"max_new_tokens": 20, "output_logits": True, "return_dict_in_generate": True}
    together = packed.generate(ids, attention_mask=mask, **options)
    assert together[CACHE_KEYWORD].store.lengths == [39, 219]
    for index, row in enumerate(rows):
        alone = packed.generate(row[None], **options)
        assert error(torch.stack(together.logits)[:, index], torch.cat(alone.logits)) < 1e-3


def test_beams_on_packed_pages_score_what_each_would_alone(packed):
    options = {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0}
    found = generated(
        packed, PROMPTS[1:], **options, return_dict_in_generate=True, output_scores=True
    )
    prompt = found.sequences.shape[1] - 30
    for ids, score in zip(found.sequences[:, None], found.sequences_scores, strict=True):
        first = packed(ids[:, :prompt], logits_to_keep=1).logits
        logits = torch.cat((first, decoded_logits(packed, ids[:, :-1], prompt)), 1)
        alone = logits.log_softmax(-1).gather(2, ids[:, prompt:, None]).sum()
        assert float(alone) == pytest.approx(float(score), abs=0.01)


def test_a_cache_carries_a_padded_batch_across_turns(exact, plain):
    def chat(model, cache):
        ids, mask = torch.empty(2, 2, 0, dtype=torch.long)
        for turn in (PROMPTS, PROMPTS[::-1], ["Yes?", "No."]):
            new = TOKENIZER(turn, return_tensors="pt", padding=True, padding_side="left")
            ids, mask = torch.cat((ids, new.input_ids), 1), torch.cat((mask, new.attention_mask), 1)
            options = {CACHE_KEYWORD: cache, "max_new_tokens": 5, "eos_token_id": None}
            ids = model.generate(ids, attention_mask=mask, **options)
            mask = torch.nn.functional.pad(mask, (0, 5), value=1)
        return ids

    cache = accel.new_cache(exact)
    ids = chat(exact, cache)
    assert torch.equal(ids, chat(plain, transformers.DynamicCache()))
    assert cache.get_seq_length() == ids.shape[1] - 1


def test_a_later_mask_may_hide_what_followed_a_rows_end(exact, plain):
    ids, mask = tiny.ids(2, 60), torch.ones(2, 60, dtype=torch.long)
    mask[0, :5] = 0

    def second_turn(model, cache, hidden):
        forward(model, ids[:, :50], cache, attention_mask=mask[:, :50])
        later = mask.clone()
        later[0, hidden] = 0
        return forward(model, ids[:, 50:], cache, attention_mask=later)

    expected = second_turn(plain, transformers.DynamicCache(), slice(40, 50))
    assert error(second_turn(exact, accel.new_cache(exact), slice(40, 50)), expected) < 2e-5
    with pytest.raises(accel.AccelError, match="only at a row's end"):
        second_turn(exact, accel.new_cache(exact), slice(40, 45))


def test_a_copied_prefix_is_independent(packed):
    ids, prefix = tiny.ids(1, 140), accel.new_cache(packed)
    prefill(packed, ids[:, :100], prefix)
    clone = copy.deepcopy(prefix)
    forward(packed, tiny.ids(1, 300), prefix)
    assert torch.equal(
        forward(packed, ids[:, 100:108], clone), decoded_logits(packed, ids, 100)[:, :8]
    )


def test_repeat_select_crop_and_reset(packed):
    ids, new, cache = tiny.ids(3, 40), tiny.ids(2, 6), accel.new_cache(packed)
    prefill(packed, ids[:, :33], cache)
    forward(packed, ids[:, 33:], cache)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([5, 0]))
    cache.crop(-7)
    expected = decoded_logits(packed, torch.cat((ids[[2, 0], :33], new), 1), 33)
    assert torch.equal(forward(packed, new, cache), expected)
    with pytest.raises(accel.AccelError, match="cannot remove 50"):
        cache.crop(-50)
    cache.reset()
    assert (cache.nbytes, cache.get_seq_length()) == (0, 0)


def test_a_block_is_far_closer_to_single_steps_than_to_float32(packed, plain):
    ids = tiny.ids(1, 164)
    steps, blocks = (decoded_logits(packed, ids, 100, block) for block in (1, 32))
    assert error(blocks, steps) < 0.1 * error(steps, plain(ids).logits[:, 100:])


def test_stats_describe_the_last_generate(llama):
    model = accel.load(llama, kv="int4", device="cpu")
    with pytest.raises(accel.AccelError, match="before the model's first generate"):
        accel.stats(model)
    cache = generated(model, eos_token_id=None, return_dict_in_generate=True)[CACHE_KEYWORD]
    stats = accel.stats(model)
    assert (stats.new_tokens, stats.target_passes) == (30, 30)
    assert (stats.kv_bytes, stats.kernels) == (cache.nbytes, native.cpu_backend())


def test_an_interrupted_pass_leaves_the_cache_usable(packed):
    def interrupt(*_):
        raise KeyboardInterrupt

    ids, cache = tiny.ids(1, 108), accel.new_cache(packed)
    prefill(packed, ids[:, :100], cache)
    with (
        packed.model.layers[1].register_forward_pre_hook(interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        forward(packed, tiny.ids(1, 8), cache)
    assert torch.equal(forward(packed, ids[:, 100:], cache), decoded_logits(packed, ids, 100))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.generate(tiny.ids(1, 1025), max_new_tokens=1), "past the model's context"),
        (lambda m: forward(m, tiny.ids(1, 4), transformers.DynamicCache()), "DynamicCache"),
        (lambda m: generated(m, cache_implementation="static"), "cache_implementation"),
        (lambda m: m(tiny.ids(1, 4), output_attentions=True), "output_attentions"),
        (lambda m: m(tiny.ids(1, 4), is_causal=False), "is_causal"),
        (lambda m: m(tiny.ids(1, 4), attention_mask=torch.ones(1, 1, 4, 4)), "2D padding mask"),
        (lambda m: m(tiny.ids(1, 4), position_ids=torch.tensor([[0, 1, 0, 1]])), "packed into"),
        (lambda m: m(tiny.ids(1, 0)), "at least one token"),
        (lambda m: m.half(), "cannot be cast"),
        (lambda m: generated(m, cache_implementation="paged"), "continuous batching"),
        (lambda m: generated(m, use_cache=False, **{CACHE_KEYWORD: accel.new_cache(m)}), "a cache"),
        (lambda m: m.generate(**TOKENIZER(PROMPTS, return_tensors="pt", padding=True)), "the left"),
    ],
)
def test_what_would_be_wrong_is_refused(packed, call, message):
    with pytest.raises(accel.AccelError, match=message):
        call(packed)
