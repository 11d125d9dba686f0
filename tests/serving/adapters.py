"""Random LoRA adapters for tiny models, and the routes that load them."""

import json
import shutil

import peft
import safetensors.torch
import torch

from accel.io.adapter_files import CONFIG, WEIGHTS
from tests import tiny

ADMIN_KEY = "test"
KINDS = {
    "attention": {"r": 4, "target_modules": ["q_proj", "v_proj"]},
    "linear": {"r": 8, "target_modules": "all-linear", "use_rslora": True, "lora_alpha": 2},
    "tables": {"r": 2, "target_modules": ["embed_tokens", "lm_head", "o_proj"], "lora_alpha": 1},
}
# Every family has this projection.
ANY_MODEL = {
    "attention": {"r": 4, "target_modules": ["o_proj"]},
    "stabilized": {"r": 8, "target_modules": ["o_proj"], "use_rslora": True},
}


def save(source, folder, seed=0, **options):
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        adapted = peft.get_peft_model(tiny.plain(source), peft.LoraConfig(**options))
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                parameter.normal_(std=0.1)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return folder


def save_all(source, folder, kinds=KINDS):
    """Their folders by name, with None for the base model."""
    saved = {name: save(source, folder / name, **options) for name, options in kinds.items()}
    return saved | {None: None}


def flags(folders):
    paths = " ".join(f"{name}={path}" for name, path in folders.items() if name)
    return f"--admin-api-key {ADMIN_KEY} --lora-paths {paths}"


def plain(source, folder):
    """transformers' model, under PEFT if there is an adapter's folder."""
    model = tiny.plain(source)
    return peft.PeftModel.from_pretrained(model, folder).get_base_model() if folder else model


@torch.no_grad()
def scores(model, prompt):
    ids = torch.tensor(prompt)
    return model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[:, 0]


def served_scores(reply):
    return torch.tensor([entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]])


def assert_scores_agree(packed, exact, prompt, reply):
    host = scores(packed, prompt)
    of_format = (scores(exact, prompt) - host).square().mean()
    assert (served_scores(reply) - host).square().mean() < of_format / 10


def changed(original, folder, tensors=lambda stored: stored, **fields):
    """A copy with other fields in its config, and with what `tensors` makes of its own."""
    shutil.copytree(original, folder)
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | fields))
    stored = safetensors.torch.load_file(original / WEIGHTS)
    safetensors.torch.save_file(tensors(stored), folder / WEIGHTS)
    return folder


def as_admin(server):
    """Loading an adapter needs the admin's key, and so does a flush once there is one."""
    server.http.headers["Authorization"] = f"Bearer {ADMIN_KEY}"
    return server


def load(server, name, folder):
    return server.http.post(
        "/load_lora_adapter", json={"lora_name": name, "lora_path": str(folder)}
    )


def unload(server, name):
    return server.http.post("/unload_lora_adapter", json={"lora_name": name})
