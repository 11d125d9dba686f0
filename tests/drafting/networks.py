"""Drafters for the tiny models, in memory and in the published formats."""

import json

import torch
from safetensors.torch import save_file

from accel.config.recipe import Recipe
from accel.hf.answers import answer
from accel.hf.runtime import tables_of
from accel.hf.target_kv import target_kv_after
from accel.io import drafter_config, drafter_files
from accel.train import design
from drafters.dflash.shape import Tables
from drafters.methods.assembly import assemble
from drafters.train.examples import Example
from drafters.train.trainer import Trainer
from quant.weights import Weight
from tests import tiny

HIDDEN = 72
DECODER = {
    "model_type": "qwen3",
    "hidden_size": HIDDEN,
    "vocab_size": tiny.VOCABULARY,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 48,
    "rope_theta": 1e4,
    "rope_scaling": None,
}
Z_LAB = DECODER | {
    "architectures": ["DFlashDraftModel"],
    "num_target_layers": 2,
    "block_size": 4,
    "dflash_config": {"mask_token_id": 290, "target_layer_ids": [0, 1]},
}
SPECULATORS = {
    "architectures": ["DFlashDraftModel"],
    "speculators_model_type": "dflash",
    "transformer_layer_config": DECODER,
    "block_size": 4,
    "mask_token_id": 290,
    "aux_hidden_state_layer_ids": [1, 2],
    "target_hidden_size": None,
}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
CONFIGS = {
    "fill-in": Z_LAB,
    "shifted": Z_LAB | {"architectures": ["Qwen3DSparkModel"]},
    "specforge": Z_LAB
    | {"dflash_config": Z_LAB["dflash_config"] | {"projector_type": "dspark", "markov_rank": 8}},
    "sliding": Z_LAB | SLIDING | {"attention_bias": True},
    "sliding both ways": Z_LAB
    | SLIDING
    | {"is_causal": False, "layer_types": ["sliding_attention"] * 2},
    "table head": Z_LAB | {"architectures": ["DSparkDraftModel"], "markov_rank": 8},
    "mlp head": Z_LAB
    | SLIDING
    | {"sample_from_anchor": True, "markov_rank": 8, "markov_head_type": "accel_mlp"},
}


def with_method(name, passes=1, is_causal=False):
    settings = {"method_name": name, "method_rank": 16, "method_passes": passes}
    return Z_LAB | SLIDING | settings | {"is_causal": is_causal}


# The tiny Llama has two layers, so only the first tap has a layer after it.
READING = {"dflash_config": {"mask_token_id": 290, "target_layer_ids": [0]}, "target_kv_width": 64}
METHOD_CONFIGS = {
    "xpress": with_method("xpress", 3),
    "dspine": with_method("dspine", is_causal=True),
    "dedit": with_method("dedit", 3),
    "flashmap": with_method("flashmap"),
    "flashmap in two jumps": with_method("flashmap", 2),
    "kv": Z_LAB | SLIDING | READING | {"draft_context": "kv"},
    "hybrid": CONFIGS["mlp head"] | READING | {"draft_context": "hybrid"},
    "dedit, hybrid": with_method("dedit", 2) | READING | {"draft_context": "hybrid"},
}
RECIPES = {
    "xpress": {"method": "xpress"},
    "dspine": {"method": "dspine"},
    "dedit": {"method": "dedit"},
    "flashmap": {"method": "flashmap"},
    "flashmap in two jumps": {"method": "flashmap", "passes": 2},
    "kv": {"markov": False, "draft_context": "kv"},
    "hybrid": {"markov": False, "draft_context": "hybrid"},
}


def network(config):
    made = assemble(drafter_config.read_shape(drafter_config.flattened(config)))
    for name, weight in made.requires_grad_(False).named_parameters():
        weight.copy_(1 + torch.randn_like(weight) / 4 if "norm" in name else weight * 2)
        if not weight.any():
            weight.normal_(std=0.1)
    for table in made.buffers():
        table.normal_(std=0.2)
    return made


def tables(ids=None):
    def target_kv(features):
        return torch.stack((features[..., :64], features[..., -64:]))

    frozen = (Weight(torch.randn(tiny.VOCABULARY, HIDDEN) / 3) for _ in range(2))
    return Tables(*frozen, ids, target_kv=target_kv)


def example(length=40, aux_layers=2):
    teacher = torch.zeros(length - 1, 1)
    features = torch.randn(length - 1, aux_layers, HIDDEN)
    return Example(torch.randint(256, (length,)), features, teacher.int(), teacher)


def saved(folder, config, tensors=None, **changes):
    """A tensor in `changes` is added, or with None left out."""
    tensors = (tensors or network(config).state_dict()) | changes
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({k: x for k, x in tensors.items() if x is not None}, folder / "model.safetensors")
    return folder


def overfitted(folder, target, model, prompts, tokens, markov=True, steps=120, **changes):
    """Writes a drafter that knows these prompts' answers by heart, and returns its shape."""
    cpu = torch.device("cpu")
    shape = design.shape_for(target, design.resolved(Recipe(markov=markov, **changes), cpu), cpu)
    examples = answer(model, prompts, shape.layer_ids, tokens)
    rate = 0.72 / shape.hidden
    tables = Tables(*tables_of(model), target_kv=target_kv_after(model, shape.layer_ids))
    trainer = Trainer(shape, tables, examples, "ce", rate, len(prompts), seed=0)
    for step in range(steps):
        trainer.step(step / steps)
    folder.mkdir(exist_ok=True)
    notes = {"held_out_tokens_per_pass": shape.drafts + 1}
    drafter_files.write(folder, trainer.trained(), None, target, notes)
    return shape
