"""Tiny EAGLE drafters and prediction heads that are often right, with references in PyTorch.

The target's embeddings are so large that a token mostly decides the next one, and a drafter passes
the token on to the head. Its random layer changes enough drafts that a fault in its attention, or
in the target's hidden states, changes the number of rounds.
"""

import json

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests import tiny
from tests.serving import hybrids

LOUDNESS = 60
AUX_LAYERS = [0, 1, 2]


def steady(built):
    with torch.no_grad():
        built.get_input_embeddings().weight *= LOUDNESS
    return built


def llama(folder, **changes):
    built = tiny.model(num_hidden_layers=4, tie_word_embeddings=False, **changes)
    return tiny.save(steady(built), folder)


def noise(*shape, std=0.12):
    return torch.normal(0, std, shape, generator=torch.Generator().manual_seed(sum(shape)))


def passing(size, gain, noise_std):
    """`[size, 2 * size]`: the first half of the input, and a little of the second."""
    return torch.cat((gain * torch.eye(size), noise(size, size, std=noise_std)), 1)


class Drafter:
    """`step` maps embeddings and features `[tokens, hidden]` to the next features and logits."""

    def __init__(self, folder):
        self.target = tiny.plain(folder).requires_grad_(False)
        self.size = self.target.config.get_text_config().hidden_size

    def features(self, ids):
        return self.target.model(ids[None]).last_hidden_state[0]

    def rounds(self, prompt, answer, steps):
        """The passes after the prompt's that give this answer."""
        ids, embed = torch.tensor(prompt + answer), self.target.get_input_embeddings()
        features, length, rounds = self.features(ids), len(prompt), 0
        while length + 1 < len(ids):
            seen, rounds = features[:length], rounds + 1
            for _ in range(steps):
                hidden, logits = self.step(embed(ids[1 : length + 1]), seen)
                if length + 2 == len(ids) or logits[-1].argmax() != ids[length + 1]:
                    break
                seen, length = torch.cat((seen, hidden[-1:])), length + 1
            length += 1
        return rounds

    def write(self, folder, tensors, **fields):
        folder.mkdir(exist_ok=True)
        copies = {name: tensor.clone() for name, tensor in tensors.items()}
        save_file(copies, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.body.config.to_dict() | fields))
        return folder


def _layer(**changes):
    built = tiny.model(seed=1, num_hidden_layers=1, tie_word_embeddings=False, **changes)
    return built.float().requires_grad_(False).model


class Eagle(Drafter):
    """Li et al., arXiv 2401.15077. It has neither a first norm nor a last one."""

    def __init__(self, folder):
        super().__init__(folder)
        self.body = _layer()
        self.body.layers[0].input_layernorm = self.body.norm = nn.Identity()
        self.fc = passing(self.size, torch.tensor(0.15) * self.target.model.norm.weight, 0.01)
        for last in (self.body.layers[0].self_attn.o_proj, self.body.layers[0].mlp.down_proj):
            last.weight /= 4

    def step(self, embeddings, features):
        inputs = torch.cat((embeddings, features), 1) @ self.fc.T
        hidden = self.body(inputs_embeds=inputs[None]).last_hidden_state[0]
        return hidden, self.target.lm_head(hidden)

    def save(self, folder):
        tensors = self.body.layers.state_dict(prefix="layers.")
        tensors |= {"fc.weight": self.fc, "fc.bias": torch.zeros(self.size)}
        return self.write(folder, tensors, architectures=["LlamaForCausalLMEagle"])


class Eagle3(Drafter):
    """Li et al., arXiv 2503.01840. A token gets in through attention alone.

    So three heads attend to the token itself and copy its embedding, and the fourth is random.
    """

    def __init__(self, folder):
        super().__init__(folder)
        self.body, size = _layer(hidden_size=self.size, num_key_value_heads=4), self.size
        attention = self.body.layers[0].self_attn
        copy = torch.zeros(3, 32, 2 * size)
        for head, rows in zip(copy, torch.eye(size).tensor_split(3), strict=True):
            head[: len(rows), :size] = rows
        copy = copy.flatten(0, 1)
        # The values also cancel most of the residual, which holds the token before.
        parts = {"q_proj": 4 * copy, "k_proj": 4 * copy, "v_proj": copy - copy.roll(size, 1)}
        for (name, part), free in zip(parts.items(), noise(3, 32, 2 * size), strict=True):
            getattr(attention, name).weight = nn.Parameter(torch.cat((part, free)), False)
        attention.o_proj.weight[:, :96] = 4 * copy[:, :size].T
        self.body.norm.weight.copy_(self.target.model.norm.weight)
        self.fc = noise(size, len(AUX_LAYERS) * size, std=0.037)
        # A smaller vocabulary in another order, as published drafters have.
        self.words = torch.arange(tiny.VOCABULARY - 1, 19, -1)

    def features(self, ids):
        states = self.target.model(ids[None], output_hidden_states=True).hidden_states
        return torch.cat([states[index + 1][0] for index in AUX_LAYERS], 1) @ self.fc.T

    def step(self, embeddings, features):
        layer, count = self.body.layers[0], len(features)
        normed = (layer.input_layernorm(part) for part in (embeddings, features))
        angles = self.body.rotary_emb(features, torch.arange(count)[None])
        attended = layer.self_attn(torch.cat(list(normed), 1)[None], angles, None)[0][0]
        hidden = features + attended
        hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        logits = self.target.lm_head(self.body.norm(hidden))
        logits[:, : self.words.min()] = -torch.inf
        return hidden, logits

    def save(self, folder):
        layer = self.body.layers[0]
        tensors = layer.state_dict(prefix="midlayer.") | {
            "midlayer.hidden_norm.weight": layer.input_layernorm.weight,
            "fc.weight": self.fc,
            "norm.weight": self.body.norm.weight,
            "lm_head.weight": self.target.lm_head.weight[self.words],
            "d2t": self.words - torch.arange(len(self.words)),
        }
        return self.write(
            folder,
            tensors,
            architectures=["LlamaForCausalLMEagle3"],
            draft_vocab_size=len(self.words),
            eagle_config={"eagle_aux_hidden_state_layer_ids": AUX_LAYERS},
        )


class PredictionHead(Drafter):
    """DeepSeek-V3's MTP (arXiv 2412.19437), or Qwen3.5's. It is saved within its target."""

    def __init__(self, kind, folder):
        is_qwen = kind.startswith("qwen")
        built = steady(hybrids.model(kind, tie_word_embeddings=False))
        built.config.num_nextn_predict_layers = 1
        super().__init__(tiny.save(built, folder))
        one = {"layer_types": ["full_attention"]} if is_qwen else {"first_k_dense_replace": 0}
        head = hybrids.model(kind, num_hidden_layers=1, **one)
        head.model.norm.load_state_dict(built.model.norm.state_dict())
        self.body = tiny.plain(tiny.save(head, folder.with_name("head"))).model
        self.fc = passing(self.size, 4, 0.05).bfloat16().float()

        # Qwen's norms add one to their weights.
        unit, norm = torch.full((self.size,), 1.0 - is_qwen), built.model.norm.weight.data
        if is_qwen:
            start, layer = "mtp.", "mtp.layers.0."
            names = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
        else:
            start = layer = f"model.layers.{built.config.num_hidden_layers}."
            names = ("enorm", "hnorm", "eh_proj", "shared_head.norm")
        tensors = load_file(folder / "model.safetensors")
        for name, tensor in zip(names, (unit, unit, self.fc, norm), strict=True):
            tensors[f"{start}{name}.weight"] = tensor.bfloat16()
        for name, tensor in load_file(folder.with_name("head") / "model.safetensors").items():
            if "layers.0." in name:
                tensors[layer + name.partition("layers.0.")[2]] = tensor
        save_file({name: x.clone() for name, x in tensors.items()}, folder / "with_head")
        (folder / "with_head").replace(folder / "model.safetensors")

    def step(self, embeddings, features):
        eps = self.target.config.rms_norm_eps
        normed = [torch.rms_norm(part, [self.size], eps=eps) for part in (embeddings, features)]
        hidden = self.body(inputs_embeds=(torch.cat(normed, 1) @ self.fc.T)[None], use_cache=False)
        return hidden[0][0], self.target.lm_head(hidden[0][0])
