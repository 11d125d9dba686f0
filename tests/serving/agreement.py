"""Compares a server's log-probabilities with those of the transformers host."""

import torch

import accel
from accel.data.prompts import encode_prompt
from tests import tiny
from tests.drafting.scripted import alone, whole_chains
from tests.serving import servers

TOP = 40
LOGPROBS = {"return_logprob": True, "top_logprobs_num": TOP}


@torch.no_grad()
def host_logprobs(model, prompt, answer, cuts=(), cached=0):
    """`[answer, vocabulary]`, in decode mode.

    The prompt is prefilled in pieces that end at `cuts`. As after a prefix hit, the residual window
    has none of the first `cached` tokens but the sinks.
    """
    cache, ids = accel.new_cache(model), torch.tensor([prompt + answer[:-1]])
    ends = sorted({*cuts, cached, len(prompt)} - {0})
    with cache.prefilling():
        for start, end in zip([0, *ends], ends, strict=False):
            logits = [tiny.forward(model, ids[:, start:end], cache)[0, -1:]]
            if end == cached:
                cache.store._residual_starts = [cached]
    if len(answer) > 1:
        # Aligned blocks, so that any eviction falls between them.
        for at in range(len(prompt) // 8 * 8, ids.shape[1], 8):
            logits.append(tiny.forward(model, ids[:, max(at, len(prompt)) : at + 8], cache)[0])
    return torch.cat(logits).log_softmax(-1)


def divergence(reference, other):
    """KL between log-probabilities `[steps, some tokens]`, with all other tokens as one."""

    def completed(logprobs):
        chances = logprobs.double().exp()
        return torch.cat((chances, (1 - chances.sum(1, keepdim=True)).clamp(min=1e-6)), 1)

    p, q = completed(reference), completed(other)
    return float((p * (p / q).log() - p + q).sum(1).mean())


def distances(packed, exact, prompt, reply, cuts=()):
    """The KL from the host to the server, and that of the format itself, on the reply's text."""
    meta, answer = reply["meta_info"], reply["output_ids"]
    served = torch.tensor([[entry[0] for entry in step] for step in meta["output_top_logprobs"]])
    tokens = torch.tensor([[entry[1] for entry in step] for step in meta["output_top_logprobs"]])
    host = host_logprobs(packed, prompt, answer, cuts, meta["cached_tokens"]).gather(1, tokens)
    dense = host_logprobs(exact, prompt, answer).gather(1, tokens)
    return divergence(host, served), divergence(dense, host)


def assert_agrees(packed, exact, prompt, reply, cuts=()):
    between_hosts, of_format = distances(packed, exact, prompt, reply, cuts)
    assert between_hosts < of_format / 10


def random_ids(count):
    return tiny.ids(count).tolist()


@torch.no_grad()
def greedy(plain, prompt, tokens):
    ids = torch.tensor([prompt])
    options = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None}
    return plain.generate(ids, attention_mask=torch.ones_like(ids), **options)[
        0, len(prompt) :
    ].tolist()


def assert_trees_change_nothing(server, prompts, tokens, **sampling):
    """Drafts whose accepted path has to move in every round give the tokens of plain steps."""

    def answers(scripts):
        server.flush()
        body = servers.request(prompts, tokens, **sampling)
        given = ({"custom_params": {"script": own, "decoys": True}} for own in scripts)
        body["sampling_params"] = [body["sampling_params"] | own for own in given]
        return server.http.post("/generate", json=body).json()

    expected = [reply["output_ids"] for reply in answers([[]] * len(prompts))]
    replies = answers([[t * (k % 11 > 0) for k, t in enumerate(own)] for own in expected])
    assert [reply["output_ids"] for reply in replies] == expected
    assert all(reply["meta_info"]["spec_verify_ct"] < tokens / 3 for reply in replies)


def chat_ids():
    texts = ("What is a tide?", "Write a Python function that sorts a list. " * 7, "Who was it?")
    return [encode_prompt(tiny.tokenizer(), text) for text in texts]


def drafter_rounds(source, draft, prompt, tokens, **options):
    """The transformers host's passes after the prompt's, if it verifies the drafter's all."""
    model = alone(accel.load(source, draft=draft, **options))
    with whole_chains():
        greedy(model, prompt, tokens)
    return accel.stats(model).target_passes - 1
