"""200 mixed requests, on a tiny model's server whose pool is too small for them."""

import random
from concurrent.futures import ThreadPoolExecutor

from tests import tiny
from tests.serving.agreement import LOGPROBS
from tests.serving.servers import request, wait_until

POOL_TOKENS = 1536
# The scheduler then expects short answers, and admits more than it can finish.
FLAGS = (
    f"--max-total-tokens {POOL_TOKENS} --max-running-requests 16 --chunked-prefill-size 256 "
    "--schedule-conservativeness 0.1"
)
KINDS = {"growing": 10, "shared": 80, "fresh": 30, "long": 30, "disconnect": 30, "too long": 20}
# SGLang reserves the whole length for a request that ignores the end token.
ENDLESS = {"ignore_eos": False, "logit_bias": {str(tiny.END): -100}}


def jobs(chance, kinds):
    """Each has a kind, a prompt and a number of tokens. Further kinds are as "shared" ones."""

    def ids(low, high):
        return [chance.randrange(tiny.PAD) for _ in range(chance.randint(low, high))]

    prefixes = [ids(n, n) for n in (70, 130, 200)]
    shapes = {
        "growing": lambda: (ids(1, 20), 300),
        "shared": lambda: (chance.choice(prefixes) + ids(1, 40), chance.randint(1, 150)),
        "fresh": lambda: (ids(1, 100), chance.randint(1, 100)),
        "long": lambda: (ids(300, 600), chance.randint(100, 250)),
        "disconnect": lambda: (chance.choice(prefixes) + ids(1, 400), 400),
        "too long": lambda: (ids(1025, 1500), 10),
    }
    work = [
        (kind, *shapes.get(kind, shapes["shared"])())
        for kind, count in kinds.items()
        for _ in range(count)
    ]
    # Those that grow come first and together, and cannot all finish in the pool.
    return sorted(work, key=lambda job: 0 if job[0] == "growing" else chance.random())


def run(server):
    """Returns each prompt that was answered to the end, with its reply."""
    work = jobs(random.Random(0), KINDS)
    with ThreadPoolExecutor(32) as pool:
        replies = list(pool.map(lambda job: send(server, *job, LOGPROBS), work))
    answered = [
        (prompt, reply) for (_, prompt, _), reply in zip(work, replies, strict=True) if reply
    ]
    assert len(answered) == 150
    assert sum(reply["meta_info"]["num_retractions"] for _, reply in answered) > 0
    assert sum(reply["meta_info"]["cached_tokens"] > 0 for _, reply in answered) > 30
    assert_every_page_returns(server)
    assert server.load()["max_total_num_tokens"] == POOL_TOKENS
    return answered


def send(server, kind, prompt, tokens, extra, **sampling):
    body = request(prompt, tokens, extra, **ENDLESS | sampling)
    if kind == "disconnect":
        with server.http.stream("POST", "/generate", json=body | {"stream": True}) as response:
            assert response.is_success
            assert next(response.iter_lines()).startswith("data:")
        return None
    response = server.http.post("/generate", json=body)
    if kind == "too long":
        assert response.status_code == 400
        assert "context length" in response.text
        return None
    assert response.is_success, response.text
    assert len(response.json()["output_ids"]) == tokens
    return response.json()


def assert_every_page_returns(server):
    """SGLang also counts its pages whenever it is idle, and ends if one is lost."""

    def is_idle():
        load = server.load()
        return not any(load[f"num_{n}"] for n in ("running_reqs", "waiting_reqs", "used_tokens"))

    wait_until(is_idle, 60)
    assert server.generate([1] * 900, 100)["meta_info"]["completion_tokens"] == 100
    assert "leak" not in server.log
