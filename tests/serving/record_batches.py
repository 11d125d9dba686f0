"""Records what real servers ask of the pool, for `bench/gpu/replay.py`.

Run `python -m tests.serving.record_batches` after a change of SGLang's version.
"""

import json
import os
import tempfile
from pathlib import Path

TARGET = Path(__file__).parents[2] / "bench/gpu/sglang_batches.jsonl"
FLAGS = "--max-total-tokens 2048 --max-running-requests 4 --chunked-prefill-size 128"


def register():
    """Runs inside the server, as a plugin."""
    if "ACCEL_SGLANG_PLAN" not in os.environ:
        return
    from accel.sglang.attention import PoolAttention
    from accel.sglang.worker import Worker
    from kvcache.pool.shared import SharedPool
    from kvcache.pool.sinks import SinkBank

    keys = {}

    def before(owner, name, describe):
        stock = getattr(owner, name)

        def recorded(*given, **named):
            if event := describe(*given, **named):
                with open(os.environ["RECORDING"], "a") as file:
                    print(json.dumps(event, separators=(",", ":")), file=file)
            return stock(*given, **named)

        setattr(owner, name, recorded)

    def number(key):
        return keys.setdefault(key, len(keys))

    before(SharedPool, "admit", lambda _, row, cached, key: {"admit": [row, cached, number(key)]})
    before(SinkBank, "save", lambda _, key, row: {"save": [number(key), row]})
    before(PoolAttention, "init_forward_metadata_out_graph", _forward)
    stock_drafting = Worker.new_drafting
    Worker.new_drafting = lambda worker, runs_ahead: stock_drafting(worker, True)


def _forward(attention, batch, in_capture=False):
    names = ["req_pool_indices", "seq_lens"]
    event = {"forward_mode": batch.forward_mode.name}
    if batch.forward_mode.is_target_verify():
        event["draft_token_num"] = batch.spec_info.draft_token_num
    elif batch.forward_mode.is_extend():
        names += ["extend_prefix_lens", "extend_seq_lens"]
    pages = attention.req_to_token_pool.req_to_token[batch.req_pool_indices, :384:64] // 64
    return (
        event | {name: getattr(batch, name).tolist() for name in names} | {"pages": pages.tolist()}
    )


def main():
    from tests import tiny
    from tests.serving import servers
    from tests.serving.agreement import random_ids

    TARGET.unlink(missing_ok=True)
    for drafts in ("", "--draft lookup"):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            env = servers.with_plugin(folder, "record_batches") | {"RECORDING": str(TARGET)}
            command = (*servers.ACCEL_SERVE, tiny.save(tiny.model("qwen3"), folder / "model"))
            width = "--speculative-num-draft-tokens 8" * bool(drafts)
            with TARGET.open("a") as file:
                print(json.dumps({"server": f"--kv int4 {drafts}".strip()}), file=file)
            flags = f"--kv int4 {drafts} -- {FLAGS} {width} --skip-server-warmup"
            with servers.running(command, flags, folder, env) as server:
                prefix = random_ids(190)
                server.generate(prefix, 4)
                prompts = [prefix + random_ids(5), *map(random_ids, (2, 60, 300)), [5] * 50]
                body = servers.request(prompts, 0)
                body["sampling_params"] = [
                    body["sampling_params"] | {"max_new_tokens": tokens, "logit_bias": {"5": 100}}
                    for tokens in (6, 14, 9, 4, 20)
                ]
                server.http.post("/generate", json=body).raise_for_status()


if __name__ == "__main__":
    main()
