"""N-grams and a smaller model as a server's sources of drafts."""

import re

import pytest

import accel
from tests import tiny
from tests.serving import servers
from tests.serving.agreement import chat_ids, greedy
from tests.serving.scripted_plugin import run_ahead

pytestmark = servers.needs_sglang


def passes_of(server, plain, prompt, tokens=60, mode="free"):
    """In both modes the controller verifies every draft, so that no count depends on timing."""
    reply = server.generate(prompt, tokens, custom_params={mode: True})
    assert reply["output_ids"] == greedy(plain, prompt, tokens)
    return reply["meta_info"]["spec_verify_ct"]


def serving(source, flags, folder):
    env = servers.with_plugin(folder, "scripted_plugin")
    flags += " -- --max-total-tokens 4096"
    return servers.running((*servers.ACCEL_SERVE, source), flags, folder, env)


@pytest.mark.parametrize("flags", ["", "--draft-memory shared"])
def test_a_table_drafts_and_requests_teach_each_other_only_if_asked(llama, tmp_path, flags):
    bundle, plain = accel.compress(llama, tmp_path / "bundle", draft="ngram"), tiny.plain(llama)
    with serving(bundle, flags, tmp_path) as server:
        for prompt, is_ahead in zip(chat_ids()[::2], (False, True), strict=True):
            with run_ahead(server, is_ahead):
                first, second = (passes_of(server, plain, prompt) for _ in range(2))
            assert second < first if flags else second == first < 59


def test_a_smaller_model_drafts(llama, tmp_path):
    small = accel.compress(llama, tmp_path / "small", weights="int8", calibration_tokens=0)
    plain = tiny.plain(llama)
    with serving(llama, f"--draft {small}", tmp_path) as server:
        assert re.search(r"the drafter has \d+ bytes", server.log)
        assert all(passes_of(server, plain, prompt, mode="alone") < 45 for prompt in chat_ids())
        replies = server.generate(chat_ids(), 40)
    assert [x["output_ids"] for x in replies] == [greedy(plain, p, 40) for p in chat_ids()]
