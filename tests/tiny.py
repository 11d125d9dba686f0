"""Tiny random models, and ways to run them."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import accel
from accel.probe.configs import auto_class
from accel.probe.trace import CACHE_KEYWORD

VOCABULARY = 300
PAD, END = 256, 257
_SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 256,
}
_ALTERNATING = {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama3": ("llama", {"rope_parameters": _LLAMA3_ROPE, "head_dim": 128, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 48, "head_dim": 80}),
    "qwen2": ("qwen2", {"head_dim": 64, "use_sliding_window": True, **_ALTERNATING}),
    "qwen3": ("qwen3", {"head_dim": 96, "rope_parameters": _YARN}),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    ),
    "gemma3": ("gemma3_text", {"head_dim": 256, "final_logit_softcapping": 30.0, **_ALTERNATING}),
    "gpt2": ("gpt2", {}),
}


def model(name="llama", seed=0, **changes):
    """Biases and norms are random too, so that leaving one out changes the result."""
    kind, fields = CONFIGS[name]
    shared = {"vocab_size": VOCABULARY, "n_embd": 64, "n_head": 2, "n_layer": 2}
    tokens = {"bos_token_id": None, "eos_token_id": END, "pad_token_id": PAD}
    config = transformers.AutoConfig.for_model(
        kind, **(shared if kind == "gpt2" else _SHARED) | tokens | fields | changes
    )
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        built = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in built.parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=0.12)
            else:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return built.bfloat16().eval()


def tokenizer():
    """One token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [*alphabet, "<pad>", "<end>", *(f"<{n}>" for n in range(END + 1, VOCABULARY))]
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<end>", chat_template=template
    )


def save(built, folder, **keywords):
    built.save_pretrained(folder, **keywords)
    tokenizer().save_pretrained(folder)
    return folder


def plain(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    # In 5.17, transformers' default attention silently leaves a soft cap out.
    eager = {"attn_implementation": "eager"} if getattr(config, "attn_logit_softcapping", 0) else {}
    return auto_class(config).from_pretrained(
        folder, dtype=torch.float32, use_kernels=False, **eager
    )


def ids(*shape):
    return torch.randint(PAD, shape)


@torch.no_grad()
def forward(loaded, tokens, cache, **keywords):
    return loaded(tokens, **{CACHE_KEYWORD: cache}, **keywords).logits


def prefill(loaded, tokens, cache, **keywords):
    """As `generate` reads a prompt, but with all the logits."""
    with cache.prefilling():
        return forward(loaded, tokens, cache, **keywords)


def decoded_logits(loaded, tokens, history, block=8):
    """The logits after `history`, in decode mode, so that they depend on the stored pages."""
    cache = accel.new_cache(loaded)
    prefill(loaded, tokens[:, :history], cache)
    parts = tokens[:, history:].split(block, 1)
    return torch.cat([forward(loaded, part, cache) for part in parts], 1)


def error(actual, expected):
    return float((actual - expected).detach().norm() / expected.detach().norm())


def kl(actual, expected):
    """The mean KL of logits from the expected ones, in nats."""
    actual, expected = (x.detach().log_softmax(-1) for x in (actual, expected))
    return float((expected.exp() * (expected - actual)).sum(-1).mean())
