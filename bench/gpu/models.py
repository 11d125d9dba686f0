"""Models of Qwen3-8B's shape with random weights, and a check of a step against the references."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

import accel
from accel.hf.cache import CACHE_KEYWORD
from accel.hf.model import runtime_of
from bench.core import devices
from bench.engines.decoding import Generating
from bench.gpu.stage import Stage
from bench.kernels import operators
from quant import native
from quant.kernels import backends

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
TINY = dict(zip(QWEN3_8B, (256, 64, 64, 2, 2, 1, 32, 1024), strict=True))
# Deep random MLPs amplify rounding until it looks like a fault, so all weigh as much as these few.
UNDAMPED_LAYERS = 4
# Rounding to bfloat16 then comes to a per cent or two, and a wrong history to about 1.
TOLERANCE = 0.15


def plain(stage: Stage, kind: str = "qwen3", **changes: Any) -> Any:
    """The same weights each time. It has no end token, so that it writes as much as is asked."""
    devices.free_memory(stage.device)
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    fields = stage.pick(QWEN3_8B, TINY) | tokens | changes
    config = transformers.AutoConfig.for_model(kind, **fields)
    torch.manual_seed(0)
    with stage.device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=stage.dtype)
    for name, weight in model.requires_grad_(False).named_parameters():
        if "down_proj" in name:
            weight *= min(1, UNDAMPED_LAYERS / config.num_hidden_layers)
    return model.eval()


def loaded(model: Any, **options: Any) -> Any:
    """`accel.load`, in place. A kernel that fails its check there fails the part."""
    accel.load(model, **options)
    if reason := backends.broken_reason(model.device):
        raise RuntimeError(f"the kernels failed their check at load: {reason}")
    return model


def random_ids(model: Any, batch: int, tokens: int) -> torch.Tensor:
    seeded = torch.Generator().manual_seed(tokens)
    ids = torch.randint(model.config.vocab_size, (batch, tokens), generator=seeded)
    return ids.to(model.device)


@contextmanager
def without_graphs(model: Any) -> Iterator[None]:
    runtime = runtime_of(model)
    graphs, runtime.graphs = runtime.graphs, None
    try:
        yield
    finally:
        runtime.graphs = graphs


@torch.no_grad()
def next_logits(engine: Generating) -> tuple[torch.Tensor, torch.Tensor]:
    """The last sequence's `[vocabulary]`, as decoding gives them and as the references do."""
    model, ids, alone = engine.model, engine.ids[:, -1:], copy.deepcopy(engine.cache)
    alone.batch_select_indices([len(ids) - 1])
    with without_graphs(model), native.use_backend(native.REFERENCE):
        expected = model(ids[-1:], **{CACHE_KEYWORD: alone}).logits[0, 0]
    return model(ids, **{CACHE_KEYWORD: engine.cache}).logits[-1, 0], expected
