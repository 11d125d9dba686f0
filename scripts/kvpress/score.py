"""Scores presses that keep a quarter, and asks the questions after. It runs beside kvpress."""

import contextlib
import json
import statistics
import sys
from pathlib import Path
from typing import Any

import kvpress
import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

KEEP = 0.25
cases = json.loads(Path(sys.argv[2]).read_text())
scorer, history = load_file(Path(sys.argv[1], "evict.safetensors")), cases["history"]
model = AutoModelForCausalLM.from_pretrained(cases["model"], dtype=torch.float32)


class OurKVzap(kvpress.ScorerPress):
    """NVIDIA has published no scorer for this model, so kvpress gets the bundle's."""

    def score(self, module: Any, hidden: torch.Tensor, *unused: Any) -> torch.Tensor:
        own = {name: x[module.layer_idx] for name, x in scorer.items()}
        inner = F.gelu(F.linear(hidden, own["first"][0], own["first_bias"][0]))
        return F.linear(inner, own["last"], own["last_bias"]).mT


@torch.no_grad()
def continuations(press: Any, ids: list[int], endings: list[list[int]]) -> tuple[list[Any], int]:
    """Each ending's log-probabilities `[tokens, vocabulary]` after `ids`, and the bytes held."""
    with press(model) if press else contextlib.nullcontext():
        cache = model(torch.tensor([ids]), logits_to_keep=1).past_key_values
    length, found = cache.get_seq_length(), []
    held = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    for ending in endings:
        positions = len(ids) + torch.arange(len(ending))[None]
        output = model(torch.tensor([ending]), position_ids=positions, past_key_values=cache)
        found.append(output.logits[0].log_softmax(-1))
        cache.crop(length)
    return found, held


presses = {
    "dense": None,
    "StreamingLLMPress": kvpress.StreamingLLMPress(1 - KEEP),
    "KnormPress": kvpress.KnormPress(1 - KEEP),
    "SnapKVPress": kvpress.SnapKVPress(1 - KEEP),
    "ExpectedAttentionPress": kvpress.ExpectedAttentionPress(1 - KEEP),
    "DMSPress, our KVzap scorer": kvpress.DMSPress(
        OurKVzap(), float(np.quantile(scorer["quantiles"], 1 - KEEP))
    ),
}
dense: list[torch.Tensor] = []
for name, press in presses.items():
    runs = [continuations(press, ids[:history], [ids[history:]]) for ids in cases["passages"]]
    dense = dense or [own for (own,), _ in runs]
    kls = [(p.exp() * (p - q)).sum(1).mean() for p, ((q,), _) in zip(dense, runs, strict=True)]
    hits = 0
    for ids, needles in cases["needles"]:
        answers, _ = continuations(press, ids, [asked for _, asked, _ in needles])
        for own, (_, asked, count) in zip(answers, needles, strict=True):
            hits += own[-count - 1 : -1].argmax(1).tolist() == asked[-count:]
    kl, kept = statistics.mean(map(float, kls)), 1 - getattr(press, "compression_ratio", 0)
    print(f"{name}: KL {kl:.3f}, {hits} needles, {runs[0][1]:,} bytes, {kept:.0%} kept", flush=True)
