"""Tiny models that draft for themselves."""

import torch
import transformers
from safetensors.torch import load_file, save_file

import accel
from accel.compression.parts import write_bundle
from accel.compression.stages.early_exit import ExitPart
from accel.config.recipe import Recipe
from accel.hf.answers import answer
from accel.io.checkpoint import Checkpoint
from accel.train import design
from accel.train.offline.kinds import SelfKind
from drafters.self_drafting.tide.exits import shapes
from tests import tiny, zoo
from tests.serving import hybrids

DEPTH, ROUTERS = 6, [1, 3]
ANSWER_TOKENS = 24


def prompts():
    return torch.randint(tiny.PAD, (8, 9), generator=torch.Generator().manual_seed(1)).tolist()


def overfitted(source, folder, method, steps, **changes):
    """Writes a drafter that has learnt the answers to `prompts` by heart."""
    target, model = Checkpoint.find(source), accel.load(source, device="cpu")
    options = {"loss": "ce", "batch": 8, "learning_rate": 0.01} | changes
    kind = SelfKind(
        target, model, design.resolved(Recipe(method=method, **options), model.device), False
    )
    trainer = kind.new_trainer(answer(model, prompts(), kind.layer_ids, ANSWER_TOKENS), None)
    for step in range(steps):
        trainer.step(step / steps)
    folder.mkdir()
    kind.write(folder, {})
    return folder


def deep(folder, name="llama", **changes):
    """Its later layers change little, so that an early exit is often right."""
    built = tiny.model(name, num_hidden_layers=DEPTH, **changes)
    for layer in built.model.layers[ROUTERS[0] + 1 :]:
        layer.self_attn.o_proj.weight.data *= 0.1
        layer.mlp.down_proj.weight.data *= 0.1
    # Otherwise all of a long text's states are alike, and so are the routers' choices.
    for layer in built.model.layers[: ROUTERS[0] + 1]:
        layer.self_attn.o_proj.weight.data *= 0.2
    return tiny.save(built, folder)


def with_routers(source, folder):
    """A bundle whose random routers each let about half of the tokens leave."""
    checkpoint, generator = Checkpoint.find(source), torch.Generator().manual_seed(0)
    hidden = checkpoint.config.hidden_size
    weights = {
        name: torch.randn(len(ROUTERS), *shape, generator=generator)
        for name, shape in shapes(hidden, 16).items()
    }
    weights["lens"] = torch.eye(hidden) + 0.005 * weights["lens"]
    weights["up"] -= weights["up"].mean(2, keepdim=True)
    weights |= {"lens_bias": 0.01 * weights["lens_bias"], "reach": torch.full((2,), 99.0)}
    write_bundle(folder, checkpoint, [ExitPart(ROUTERS, weights, 0.5)])
    return folder


def with_head(kind, folder, **changes):
    """A checkpoint with a random prediction head, under the names that its family publishes."""
    built = hybrids.model(kind, tie_word_embeddings=False, **changes)
    config, is_qwen = built.config, kind.startswith("qwen")
    config.num_nextn_predict_layers = 1
    tiny.save(built, folder)
    one = {"layer_types": ["full_attention"]} if is_qwen else {"first_k_dense_replace": 0}
    donor = hybrids.model(kind, seed=1, num_hidden_layers=1, **one)
    layer = load_file(
        tiny.save(donor, folder.with_name(f"{folder.name}-donor")) / "model.safetensors"
    )
    start = inner = f"model.layers.{config.num_hidden_layers}."
    names = ("enorm", "hnorm", "shared_head.norm", "eh_proj")
    if is_qwen:
        start, inner = "mtp.", "mtp.layers.0."
        names = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")
    size, generator = config.hidden_size, torch.Generator().manual_seed(0)
    norms = 0.2 * torch.randn(3, size, generator=generator) + (not is_qwen)
    own = (*norms, 0.1 * torch.randn(size, 2 * size, generator=generator))
    head = {f"{start}{name}.weight": x.bfloat16() for name, x in zip(names, own, strict=True)}
    head |= {inner + k.partition("layers.0.")[2]: x for k, x in layer.items() if "layers.0." in k}
    return changed(folder, head)


def changed(folder, tensors):
    """A tensor is added or replaced, or with None left out."""
    whole = load_file(path := folder / "model.safetensors") | tensors
    save_file(
        {k: x.clone() for k, x in whole.items() if x is not None}, folder / "new", {"format": "pt"}
    )
    (folder / "new").replace(path)
    return folder


def stock_with_head(folder):
    """For `use_mtp`, which looks for a head at the published depth, and not yet for Qwen3.5's."""
    plain = tiny.plain(folder)
    depth = plain.config.num_hidden_layers
    plain._keys_to_ignore_on_load_unexpected = [r"^mtp\.", rf"model\.layers\.{depth}\..*"]
    if plain.config.model_type.startswith("qwen"):
        plain.config.num_mtp_layers, plain.config.mtp_layer_types = 1, ["full_attention"]
    return plain


def with_assistant(folder, window=256, is_wrapped=False, **changes):
    """Gemma 4, with its assistant beside it."""
    text = {"sliding_window": window, "global_head_dim": 32}
    if is_wrapped:
        tiny.save(
            zoo.model("gemma4", text_config=zoo.config("gemma4_text", **text).to_dict()), folder
        )
    else:
        tiny.save(zoo.model("gemma4_text", **text), folder)
    own = {"hidden_size": 32, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    own = zoo.config("gemma4_text", **text | own | {"num_kv_shared_layers": 4})
    fields = {"backbone_hidden_size": 64, "num_centroids": 10, "centroid_intermediate_top_k": 3}
    config = transformers.Gemma4AssistantConfig(text_config=own, **fields | changes)
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(1)
        built = transformers.Gemma4AssistantForCausalLM(config)
        for parameter in built.parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=0.15)
        if built.masked_embedding:
            built.masked_embedding.token_ordering.copy_(torch.randperm(tiny.VOCABULARY))
    built.save_pretrained(f"{folder}-assistant")
    return folder
