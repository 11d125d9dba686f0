"""What must hold under each of SGLang's own algorithms, whatever the drafter."""

import math
import re

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from tests.serving.agreement import LOGPROBS, assert_agrees, greedy, host_logprobs, random_ids
from tests.serving.servers import request

CHUNK = 256
TOKENS = 60
# With fewer tokens, many seeds get no draft accepted on the long prompt.
PLAIN_DFLASH = {"markov": False, "window": 16, "vocabulary": 0, "tokens": 12000, "steps": 160}
# SGLang takes top-p of the whole distribution, so it goes first.
SAMPLINGS = [{}, {"top_k": 4}, {"top_p": 0.7}, {"top_p": 0.5, "top_k": 3}]
_FILTERS = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper}


def flags(algorithm, drafter=None):
    path = f"--speculative-draft-model-path {drafter}" if drafter else ""
    return f"--speculative-algorithm {algorithm} {path} --chunked-prefill-size {CHUNK}"


def answered(server):
    """Prompts with greedy replies: one in chunks, and then a batch that reuses part of it."""
    server.flush()
    long = random_ids(300)
    batch = [long[:270] + random_ids(9), random_ids(1), random_ids(62)]
    replies = [server.generate(long, TOKENS, LOGPROBS), *server.generate(batch, TOKENS, LOGPROBS)]
    assert replies[1]["meta_info"]["cached_tokens"] >= 192
    return list(zip([long, *batch], replies, strict=True))


def tokens_per_round(replies):
    tokens = sum(len(reply["output_ids"]) - 1 for reply in replies)
    return tokens / sum(reply["meta_info"]["spec_verify_ct"] for reply in replies)


def assert_exact(server, drafter, steps=3):
    """The tokens are transformers', in as many rounds as the drafter's reference takes."""
    pairs = answered(server)
    for prompt, reply in pairs:
        assert reply["output_ids"] == (answer := greedy(drafter.target, prompt, TOKENS))
        assert reply["meta_info"]["spec_verify_ct"] == drafter.rounds(prompt, answer, steps)
    assert tokens_per_round([reply for _, reply in pairs]) > 1.5


def assert_packed(server, packed, exact, gain=1.5):
    """Blocks read the pages as the transformers host's steps do, and each token is the best."""
    pairs = answered(server)
    for prompt, reply in pairs:
        meta = reply["meta_info"]
        cuts = range(meta["cached_tokens"], len(prompt), CHUNK)
        assert reply["output_ids"] == [step[0][1] for step in meta["output_top_logprobs"]]
        host = host_logprobs(packed, prompt, reply["output_ids"], cuts, meta["cached_tokens"])
        chosen = host.gather(1, torch.tensor(reply["output_ids"])[:, None])[:, 0]
        # The two hosts may break a near tie differently.
        assert (host.amax(1) - chosen).max() < 0.02
        assert_agrees(packed, exact, prompt, reply, cuts)
    assert tokens_per_round([reply for _, reply in pairs]) > gain


@torch.no_grad()
def assert_samples(server, plain, temperature, sampling):
    """Each token's place in its own distribution, likeliest first, must be uniform.

    Accepting too many drafts, or too few, would bend those places. By the DKW inequality, a right
    server fails once in a million runs.
    """
    prompts, places = [random_ids(8) for _ in range(12)], []
    asked = {"return_logprob": True}
    replies = server.generate(prompts, 100, asked, temperature=temperature, **sampling)
    for prompt, reply in zip(prompts, replies, strict=True):
        answer = torch.tensor(reply["output_ids"])[:, None]
        logits = plain(torch.tensor([prompt + reply["output_ids"]])).logits[0]
        logits = logits[len(prompt) - 1 : -1] / temperature
        served = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
        expected = logits.log_softmax(1).gather(1, answer)[:, 0]
        assert served == pytest.approx(expected.tolist(), abs=2e-3)
        for name, value in sampling.items():
            logits = _FILTERS[name](value)(None, logits)
        own = (chances := logits.softmax(1)).gather(1, answer)
        assert own.all()
        places.append((chances * (chances > own)).sum(1) + own[:, 0] * torch.rand(len(own)))
    found = torch.cat(places).sort().values
    distance = (found - torch.linspace(0, 1, len(found))).abs().max()
    assert distance < math.sqrt(math.log(2e6) / 2 / len(found))
    assert tokens_per_round(replies) > 1.02


def assert_seeds_hold(server):
    """A seed gives the text of single steps, which prefills of one token stand in for."""
    prompt, sampling = random_ids(20), {"temperature": 0.5, "top_k": 5, "sampling_seed": 7}
    text = server.generate(prompt, 20, **sampling)["output_ids"]
    steps = server.generate([prompt + text[:end] for end in range(20)], 1, **sampling)
    assert [step["output_ids"][0] for step in steps] == text
    assert text != server.generate(prompt, 20)["output_ids"]


def assert_refuses_masks(server):
    body = request([1, 2], 5, {"return_sampling_mask": True}, temperature=1, top_k=5)
    response = server.http.post("/generate", json=body)
    assert (response.status_code, "return_sampling_mask" in response.text) == (400, True)


def assert_within_budget(server, budget, pool_token_bytes, draft_token_bytes):
    """The drafter's real bytes and the target's pages fit in the budget, and nearly fill it."""
    held, tokens = map(int, re.search(r"pool of (\d+) bytes for (\d+)", server.log).groups())
    drafter = int(re.search(r"drafter's KV takes (\d+)", server.log)[1])
    assert drafter == (tokens + 64) * draft_token_bytes
    assert 0.8 * budget < drafter + tokens * pool_token_bytes < held <= budget
