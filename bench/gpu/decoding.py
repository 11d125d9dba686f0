"""The transformers host on a model of Qwen3-8B's shape, with random weights."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers

import accel
from accel.compression.stages.kv import KVPart
from accel.config.kv import EXACT, KVSettings
from accel.hf import model as host
from accel.hf.cache import CACHE_KEYWORD
from accel.hf.loading import adopt
from accel.resolve import Parts
from bench.core import timing
from bench.core.results import Row
from bench.gpu.stage import Stage
from bench.kernels import operators
from quant import native
from quant.kernels.check import worst_error

QWEN3_8B = {
    "vocab_size": 151936,
    "hidden_size": operators.HIDDEN,
    "intermediate_size": operators.INNER,
    "num_hidden_layers": 36,
    "num_attention_heads": operators.QUERY_HEADS,
    "num_key_value_heads": operators.KV_HEADS,
    "head_dim": operators.HEAD_DIM,
    "max_position_embeddings": 40960,
}
TINY = dict(zip(QWEN3_8B, (256, 64, 64, 1, 2, 1, 32, 512), strict=True))
# Rounding to bfloat16 through all the layers comes to a few per cent.
TOLERANCE = 0.15


@torch.no_grad()
def decode(stage: Stage) -> Iterator[Row]:
    config = transformers.Qwen3Config(**stage.pick(QWEN3_8B, TINY))
    context, steps, rounds = stage.pick((8192, 8, 5), (150, 1, 1))
    plain = transformers.AutoModelForCausalLM.from_config(config, dtype=stage.dtype).eval()
    shared = {id(weight): weight for weight in plain.parameters() if weight.is_cuda}
    model = adopt(copy.deepcopy(plain, shared), owns_weights=False)
    prompt, answer = torch.randint(config.vocab_size, (1, context + steps)).split(context, 1)
    # A default device adds a hook in Python to every operator.
    torch.set_default_device(None)

    def logits(engine: Any, cache: Any) -> torch.Tensor:
        made = [engine(token, **{CACHE_KEYWORD: cache}).logits for token in answer.split(1, 1)]
        cache.crop(-steps)
        stage.synchronize()
        return torch.cat(made, 1)

    def prefilled(engine: Any, cache: Any) -> Any:
        engine(prompt, logits_to_keep=1, **{CACHE_KEYWORD: cache})
        return partial(logits, engine, cache)

    theirs = prefilled(plain, transformers.DynamicCache())
    expected = theirs()
    for kv in stage.pick([EXACT, "int4", "int2"], [EXACT, "int4"]):
        if kv != EXACT:
            part = KVPart(KVSettings.resolve({"kv": kv}), probe=prompt[0, :128].tolist())
            host.use_parts(model, Parts(part))
        ours = prefilled(model, accel.new_cache(model))
        actual = ours()
        with native.use_backend(native.REFERENCE):
            error = worst_error(actual, ours())
        distance = worst_error(actual, expected)
        seconds = timing.interleave({"accel": ours, "transformers": theirs}, rounds)
        yield {
            "kv": kv,
            "context": context,
            "error": error,
            "distance_to_transformers": distance,
            "tokens_per_second": timing.spread([steps / s for s in seconds["accel"]]),
            "speed_over_transformers": timing.ratio(seconds["transformers"], seconds["accel"]),
            "ok": error < TOLERANCE and (kv != EXACT or distance < TOLERANCE),
        }
