"""Runs in SGLang's environment: rollouts from an `Engine` whose weights change twice."""

import json
import sys
from pathlib import Path

import sglang
from safetensors.torch import load_file


def main(job):
    engine = sglang.Engine(
        model_path=job["first"], accel_kv="kv4-rl", accel_recent=16, max_total_tokens=2048
    )
    sampling = {"max_new_tokens": 80, "temperature": 1, "ignore_eos": True}
    found = {}

    def roll_out(name):
        found[name] = engine.generate(
            input_ids=job["prompt"], sampling_params=sampling, **job["extra"]
        )

    roll_out("first")
    assert engine.update_weights_from_disk(job["second"])[0]
    roll_out("second")
    roll_out("second again")
    found["read back"] = engine.get_weights_by_name("model.layers.1.mlp.up_proj.weight", 2)

    weights = list(load_file(Path(job["third"], "model.safetensors")).items())
    engine.begin_weight_update()
    assert engine.update_weights_from_tensor(weights[:7], flush_cache=False)[0]
    assert engine.update_weights_from_tensor(weights[7:])[0]
    roll_out("third, during the update")
    engine.end_weight_update()
    roll_out("third")
    engine.shutdown()
    return found


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(main(json.loads(sys.argv[1]))))
