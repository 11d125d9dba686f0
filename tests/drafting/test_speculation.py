"""Whatever is drafted, `generate` gives what it gives without drafts."""

import copy
import string

import pytest
import torch
import transformers

import accel
from accel.hf.cache import CACHE_KEYWORD
from tests import tiny
from tests.drafting.scripted import Oracle, draft_with
from tests.tiny import error

pytestmark = pytest.mark.usefixtures("verify_everything")
TOKENIZER = tiny.tokenizer()
PROMPTS = ["A short one.", "A much longer prompt, which runs past one page of tokens. " * 2, "Hi"]


@pytest.fixture(scope="module")
def plain(llama):
    return tiny.plain(llama)


@pytest.fixture(scope="module")
def model(llama):
    return accel.load(llama, device="cpu")


def encoded(prompts=PROMPTS):
    return dict(TOKENIZER(prompts, return_tensors="pt", padding=True, padding_side="left"))


def generated(model, inputs, **options):
    torch.manual_seed(0)
    return model.generate(**inputs, **{"max_new_tokens": 60} | options)


def oracle_for(output, inputs, *arguments, **keywords):
    ids = getattr(output, "sequences", output)
    pads = (inputs["attention_mask"] == 0).sum(1)
    pads = pads.repeat_interleave(len(ids) // len(pads))
    return Oracle(
        [row[n:].tolist() for row, n in zip(ids, pads, strict=True)], *arguments, **keywords
    )


def uneven(row, slot):
    """The first row accepts everything, and the others three tokens or none."""
    return slot == (None, 3, 0)[row % 3]


def assert_same(model, plain, inputs, *arguments, **options):
    """Returns the new tokens, after checking them under an oracle and under uneven acceptance."""
    expected = generated(plain, inputs, **options)
    for keywords in ({"wrong": uneven}, {}):
        drafting = draft_with(model, oracle_for(expected, inputs, *arguments, **keywords))
        assert torch.equal(generated(drafting, inputs, **options), expected)
    return expected[:, inputs["input_ids"].shape[1] :]


def spelling(inputs, *texts):
    """A grammar under which row i writes `texts[i]`, and then full stops."""
    scripts, start = [TOKENIZER(text).input_ids for text in texts], inputs["input_ids"].shape[1]
    return lambda row, ids: scripts[row][len(ids) - start :][:1] or TOKENIZER(".").input_ids


class Recorder:
    def __init__(self):
        self.pieces, self.ends = [], 0

    def put(self, tokens):
        self.pieces.append(tokens.tolist())

    def end(self):
        self.ends += 1


@pytest.mark.parametrize("wrong_slot", [None, *range(8)])
def test_greedy_output_is_unchanged_wherever_a_draft_fails(model, plain, wrong_slot):
    ids, options = tiny.ids(20, 10), {"max_new_tokens": 128, "eos_token_id": None}
    expected = plain.generate(ids, **options)
    oracle = Oracle(expected.tolist(), 8, lambda _, slot: slot == wrong_slot)
    assert torch.equal(draft_with(model, oracle).generate(ids, **options), expected)
    stats, per_pass = accel.stats(model), 9 if wrong_slot is None else wrong_slot + 1
    assert stats.target_passes == 1 + -(-127 // per_pass)
    assert stats.accepted_tokens == 20 * (128 - stats.target_passes) <= stats.drafted_tokens


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_every_architecture_drafts(checkpoint, name):
    drafting = accel.load(checkpoint(name), device="cpu")
    assert_same(drafting, tiny.plain(checkpoint(name)), encoded(), max_new_tokens=100)
    assert accel.stats(drafting).target_passes <= 5


OPTIONS = {
    "penalties": {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2},
    "minimum length": {"sequence_bias": [[[tiny.END], 50.0]], "min_new_tokens": 10},
    "bad words": {"bad_words_ids": [[n] for n in range(100)], "begin_suppress_tokens": [150]},
    "forced end": {"forced_eos_token_id": tiny.END, "max_new_tokens": 20},
    "sampling": {"do_sample": True, "temperature": 0.7, "top_k": 0},
    "top-k and top-p": {"do_sample": True, "top_k": 20, "top_p": 0.8, "min_p": 0.05},
    "several answers": {"do_sample": True, "num_return_sequences": 2, "repetition_penalty": 1.3},
    "many end tokens": {"eos_token_id": list(range(0, 300, 20))},
    "chunked prefill": {"prefill_chunk_size": 50},
    "grammar": {"prefix_allowed_tokens_fn": lambda row, ids: range(row, int(ids[-1]) % 9 + 9)},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("prompts", [PROMPTS, PROMPTS[:1]], ids=["batch", "single"])
def test_options_apply_to_each_slot(model, plain, prompts, options):
    assert_same(model, plain, encoded(prompts), **options)
    assert accel.stats(model).accepted_tokens > 0


def test_lookup_drafts_under_the_public_option(llama, plain):
    inputs, drafting = encoded(), accel.load(llama, draft="lookup", device="cpu")
    options = {"prefix_allowed_tokens_fn": spelling(inputs, *PROMPTS)}
    assert torch.equal(generated(drafting, inputs, **options), generated(plain, inputs, **options))
    assert accel.stats(drafting).target_passes < 15


@pytest.mark.parametrize(
    ("script", "limit", "expected"),
    [
        ("a<end>bc", 9, "a<end>"),
        ("a#b<end>", 9, "a#"),
        ("<end>abc", 9, "<end>"),
        ("ab<end>cde", 5, "ab<end>"),
        ("ab<end>cde", 2, "ab"),
    ],
)
def test_the_first_end_token_in_a_block_ends_the_answer(model, script, limit, expected):
    inputs = encoded(["The prompt has <end> too."])
    oracle = Oracle([inputs["input_ids"][0].tolist() + TOKENIZER(script).input_ids])
    ids = generated(
        draft_with(model, oracle),
        inputs,
        prefix_allowed_tokens_fn=spelling(inputs, script),
        eos_token_id=TOKENIZER("<end>#").input_ids,
        max_new_tokens=limit,
    )
    assert TOKENIZER.decode(ids[0, inputs["input_ids"].shape[1] :]) == expected


def test_a_refused_end_token_stops_nothing(model, plain):
    inputs = encoded(PROMPTS[:1])
    ids = generated(draft_with(model, Oracle([[tiny.END] * 200])), inputs, min_new_tokens=60)
    assert torch.equal(ids, generated(plain, inputs, min_new_tokens=60))
    assert accel.stats(model).drafted_tokens > accel.stats(model).accepted_tokens == 0


@pytest.mark.parametrize("width", [3, 7, 15])
@pytest.mark.parametrize("end_token", [tiny.END, None])
@pytest.mark.parametrize("rows", [1, 3])
def test_nothing_past_a_stop_string_is_returned_or_streamed(model, plain, width, end_token, rows):
    inputs, counting = encoded(PROMPTS[:rows]), ", ".join(map(str, range(1, 21)))
    grammar = spelling(inputs, counting, "x" * 50 + counting, "3, 4")
    options = {"prefix_allowed_tokens_fn": grammar, "max_new_tokens": 80, "eos_token_id": end_token}
    stop = {"stop_strings": "3,", "tokenizer": TOKENIZER}
    oracle = oracle_for(generated(plain, inputs, **options), inputs, width, uneven)
    ours, theirs = Recorder(), Recorder()
    ids = generated(draft_with(model, oracle), inputs, streamer=ours, **options, **stop)
    assert torch.equal(ids, generated(plain, inputs, streamer=theirs, **options, **stop))
    assert vars(ours) == vars(theirs)
    assert ids.shape[1] - inputs["input_ids"].shape[1] == (8 if rows == 1 else 58)


@pytest.mark.parametrize("limit", range(1, 21))
def test_ids_scores_stream_cache_and_stats_describe_the_same_tokens(model, plain, limit):
    inputs, streamer = encoded(), Recorder()
    options = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    options |= {"max_new_tokens": limit, "eos_token_id": None, "repetition_penalty": 1.5}
    expected = generated(plain, inputs, **options)
    drafting = draft_with(model, oracle_for(expected, inputs, 7, uneven))
    output = generated(drafting, inputs, streamer=streamer, **options)
    assert torch.equal(output.sequences, expected.sequences)
    for name in ("scores", "logits"):
        torch.testing.assert_close(output[name], expected[name], atol=1e-4, rtol=0)
    assert streamer.pieces[1:] == output.sequences[:, -limit:].T.tolist()
    assert output[CACHE_KEYWORD].get_seq_length() == output.sequences.shape[1] - 1
    assert accel.stats(model).new_tokens == limit


def test_a_stateful_processor_sees_each_committed_token_once(model):
    """Constant logits of 2 and 1.5 with a presence penalty of 1, against a draft of A, A, A."""
    a, b = TOKENIZER("AB").input_ids
    seen = []

    def penalised(ids, scores):
        seen.append(int(ids[0, -1]))
        scores = torch.full_like(scores, -torch.inf)
        scores[0, a], scores[0, b] = 2.0 - (a in seen), 1.5 - (b in seen)
        return scores

    drafting = draft_with(model, Oracle([[a] * 20]))
    ids = generated(drafting, encoded(["x"]), logits_processor=[penalised], max_new_tokens=5)
    assert TOKENIZER.decode(ids[0]) == "xABAAA"
    assert seen == ids[0, :-1].tolist()
    assert accel.stats(model).accepted_tokens == 2


def test_a_grammar_refuses_an_illegal_draft_and_never_sees_it(model):
    inputs, legal = encoded(["x", "y"]), '{"ok":true}<end>'
    grammar, seen = spelling(inputs, legal, legal), set()

    def allowed(row, ids):
        seen.add(TOKENIZER.decode(ids[1:]))
        return grammar(row, ids)

    oracle = Oracle([TOKENIZER('x{"name":1}').input_ids] * 2)
    ids = generated(draft_with(model, oracle), inputs, prefix_allowed_tokens_fn=allowed)
    assert TOKENIZER.batch_decode(ids[:, 1:]) == [legal, legal]
    assert all(map(legal.startswith, seen))


def test_rows_advance_at_their_own_pace(model, plain):
    inputs = encoded(PROMPTS[:2])
    grammar = spelling(inputs, string.ascii_letters * 2, "early<end>")
    options = {"prefix_allowed_tokens_fn": grammar, "max_new_tokens": 100}
    expected = generated(plain, inputs, **options)
    oracle = oracle_for(expected, inputs, 20, lambda row, _: row == 1)
    assert torch.equal(generated(draft_with(model, oracle), inputs, **options), expected)
    assert accel.stats(model).target_passes == 6


@pytest.mark.parametrize("name", ["llama", "qwen2"])
@pytest.mark.parametrize("kv", ["exact", "int4"])
@pytest.mark.parametrize("stop", [None, "#"])
def test_a_later_turn_finds_the_cache_that_plain_decoding_leaves(checkpoint, name, kv, stop):
    model, inputs = accel.load(checkpoint(name), kv=kv, recent=28, device="cpu"), encoded()
    grammar = spelling(inputs, "ab#cd" * 8 + "<end>", "x" * 90 + "#<end>", "y<end>")
    options = {"prefix_allowed_tokens_fn": grammar, "max_new_tokens": 120}
    oracle = oracle_for(generated(model, inputs, **options), inputs, wrong=uneven)
    question = tiny.ids(3, 5)

    def second_turn(drafter):
        cache = {CACHE_KEYWORD: accel.new_cache(model)}
        stops = {"stop_strings": stop, "tokenizer": TOKENIZER}
        ids = generated(draft_with(model, drafter), inputs, **options, **stops, **cache)
        mask = torch.ones(3, ids.shape[1] + 5, dtype=torch.long)
        mask[:, : inputs["input_ids"].shape[1]] = inputs["attention_mask"]
        later = {"input_ids": torch.cat((ids, question), 1), "attention_mask": mask}
        wanted = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 9}
        return torch.stack(generated(model, later, **cache, **wanted).logits)

    assert error(second_turn(oracle), second_turn(None)) < 1e-5


@pytest.mark.parametrize("kv", ["int4", "kv4-rl"])
def test_refused_tokens_leave_no_trace_on_packed_pages(llama, kv):
    model, ids = accel.load(llama, kv=kv, recent=8, device="cpu"), tiny.ids(1, 300)
    options = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
    expected = model.generate(ids, max_new_tokens=90, **options)
    oracle = Oracle(expected.sequences.tolist(), 4, lambda _, slot: slot > 0)
    output = draft_with(model, oracle).generate(ids, max_new_tokens=90, **options)
    assert error(torch.stack(output.logits), torch.stack(expected.logits)) < 1e-5
    assert accel.stats(model).target_passes == 46


def test_drafts_stay_within_a_context_that_has_an_end(checkpoint):
    model = draft_with(accel.load(checkpoint("gpt2"), device="cpu"), Oracle([[]]))
    stop = transformers.StoppingCriteriaList([lambda ids, _: torch.tensor([ids.shape[1] > 1024])])
    ids = model.generate(tiny.ids(1, 1015), max_new_tokens=50, stopping_criteria=stop)
    assert ids.shape[1] == 1025


def test_an_interrupted_generate_leaves_a_cache_that_can_be_cropped(model):
    def interrupt(ids, scores):
        if ids.shape[1] > 160:
            raise KeyboardInterrupt
        return torch.zeros(3, dtype=torch.bool)

    inputs, cache = encoded(), accel.new_cache(model)
    expected = generated(draft_with(model, None), inputs)
    draft_with(model, oracle_for(expected, inputs, wrong=uneven))
    with pytest.raises(KeyboardInterrupt):
        generated(model, inputs, stopping_criteria=[interrupt], **{CACHE_KEYWORD: cache})
    cache.crop(inputs["input_ids"].shape[1] - 1)
    assert torch.equal(generated(model, inputs, **{CACHE_KEYWORD: copy.deepcopy(cache)}), expected)


def test_embeddings_and_pipelines_draft_too(llama, plain):
    drafting = accel.load(llama, draft="lookup", device="cpu")
    embeddings = plain.get_input_embeddings()(tiny.ids(2, 9))
    inputs = {"inputs_embeds": embeddings}
    assert torch.equal(generated(drafting, inputs), generated(plain, inputs))
    ours, theirs = (
        transformers.pipeline("text-generation", m, tokenizer=tiny.tokenizer(), device="cpu")(
            PROMPTS, max_new_tokens=40, do_sample=False, batch_size=3
        )
        for m in (drafting, plain)
    )
    assert ours == theirs
    assert accel.stats(drafting).drafted_tokens > 0


def unchanged(ids, scores):
    return scores


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"logits_processor": [unchanged]}, "the logits processor unchanged in a batch"),
        ({"use_cache": False}, "use_cache=False"),
        ({"output_hidden_states": True}, "output_hidden_states"),
    ],
)
def test_what_turns_drafting_off_says_so(model, plain, options, reason):
    with pytest.warns(accel.AccelWarning, match=f"drafting is off.*{reason}"):
        ids = generated(draft_with(model, Oracle([[]] * 3)), encoded(), **options)
    assert torch.equal(ids, generated(plain, encoded(), **options))
    assert accel.stats(model).drafted_tokens == 0
