"""A plain drafter of ours under SGLang's own DFLASH worker, pool and layers."""

from tests import tiny
from tests.serving import servers
from tests.serving.agreement import chat_ids, drafter_rounds, greedy

pytestmark = servers.needs_sglang


def test_it_runs_there_and_is_accepted_as_in_the_transformers_host(llama, trained, tmp_path):
    # With fewer tokens, many seeds get no draft accepted on the long prompt.
    drafter = trained("llama", markov=False, window=16, vocabulary=0, tokens=12000, steps=160)
    flags = f"--speculative-algorithm DFLASH --speculative-draft-model-path {drafter}"
    flags += " --dtype float32 --max-total-tokens 2048"
    env = servers.environment(SGLANG_PLATFORM="accel")
    prompts = chat_ids()
    with servers.running((*servers.LAUNCH_SERVER, llama), flags, tmp_path, env) as server:
        replies = server.generate(prompts, 60)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply["output_ids"] == greedy(tiny.plain(llama), prompt, 60)
        rounds = drafter_rounds(llama, drafter, prompt, 60)
        assert reply["meta_info"]["spec_verify_ct"] == rounds
        assert rounds < 55
