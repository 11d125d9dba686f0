"""OLMo-2-1B, which has norms over all heads and after its branches, on its real weights."""

import pytest
import transformers

import accel
from bench.core import passages
from tests import tiny
from tests.serving import servers
from tests.serving.agreement import LOGPROBS, distances, greedy

pytestmark = [servers.needs_sglang, pytest.mark.exhaustive]
OLMO = "allenai/OLMo-2-0425-1B-Instruct"


@pytest.fixture(scope="module")
def prompts():
    """One of prose and one of code."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(OLMO)
    except OSError as error:
        pytest.skip(f"{OLMO} could not be fetched: {error}")
    return [passages.cut(tokenizer, *text, 1, 200)[0] for text in passages.texts().items()]


def test_exact_pages_give_transformers_tokens(prompts, tmp_path):
    with servers.running((*servers.ACCEL_SERVE, OLMO), "--pool-gb 0.5", tmp_path) as server:
        replies = server.generate(prompts, 32)
    plain = tiny.plain(OLMO)
    assert [x["output_ids"] for x in replies] == [greedy(plain, ids, 32) for ids in prompts]


def test_int4_pages_agree_with_the_transformers_host(prompts, tmp_path):
    """`-s` shows the distances."""
    flags = "--kv int4 --recent 16 --pool-gb 0.5"
    with servers.running((*servers.ACCEL_SERVE, OLMO), flags, tmp_path) as server:
        replies = server.generate(prompts, 64, LOGPROBS)
    models = accel.load(OLMO, kv="int4", recent=16), accel.load(OLMO)
    for prompt, reply in zip(prompts, replies, strict=True):
        between_hosts, of_format = distances(*models, prompt, reply)
        print(f"KL between the hosts {between_hosts:.2g}, of INT4 {of_format:.2g}")  # noqa: T201
        assert between_hosts < of_format / 10
