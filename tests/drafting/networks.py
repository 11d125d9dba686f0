"""Drafters for the tiny models, in memory and in the published formats."""

import json

import torch
from safetensors.torch import save_file

from accel import drafter_config, drafter_files
from accel.hf.answers import answer
from accel.hf.model import tables_of
from accel.training import design
from accel.training.recipe import Recipe
from drafters.dflash.network import Network
from drafters.dflash.shape import Tables
from drafters.training.trainer import Trainer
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
    "sliding": Z_LAB | SLIDING | {"attention_bias": True},
    "sliding both ways": Z_LAB
    | SLIDING
    | {"is_causal": False, "layer_types": ["sliding_attention"] * 2},
    "table head": Z_LAB | {"architectures": ["DSparkDraftModel"], "markov_rank": 8},
    "mlp head": Z_LAB
    | SLIDING
    | {"sample_from_anchor": True, "markov_rank": 8, "markov_head_type": "accel_mlp"},
}


def network(config):
    made = Network(drafter_config.read_shape(drafter_config.flattened(config)))
    for name, weight in made.requires_grad_(False).named_parameters():
        weight.copy_(1 + torch.randn_like(weight) / 4 if "norm" in name else weight * 2)
    return made


def saved(folder, config, tensors=None, **changes):
    """A tensor in `changes` is added, or with None left out."""
    tensors = (tensors or network(config).state_dict()) | changes
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({k: x for k, x in tensors.items() if x is not None}, folder / "model.safetensors")
    return folder


def overfitted(folder, target, model, prompts, tokens, markov=True):
    """Writes a drafter that knows these prompts' answers by heart, and returns its shape."""
    cpu = torch.device("cpu")
    shape = design.shape_for(target, design.settled(Recipe(markov=markov), cpu), cpu)
    examples = answer(model, prompts, shape.layer_ids, tokens)
    rate = 0.72 / shape.hidden
    trainer = Trainer(shape, Tables(*tables_of(model)), examples, "ce", rate, len(prompts), seed=0)
    for step in range(120):
        trainer.step(step / 120)
    folder.mkdir(exist_ok=True)
    notes = {"held_out_tokens_per_pass": shape.drafts + 1}
    drafter_files.write(folder, trainer.trained(), None, target, notes)
    return shape
