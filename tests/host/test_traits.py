"""Traits of particular families: latents, odd head sizes, RoPE that changes, fusion and images."""

import json

import pytest
import safetensors.torch
import torch
import transformers

import accel
from accel.hf.layers import FusedLayer, FusedMLP
from accel.hf.observed import ObservedTransformer
from accel.hf.runtime import runtime_of
from tests import tiny, zoo
from tests.tiny import decoded_logits, error


def pair(built, folder, **options):
    tiny.save(built, folder)
    return accel.load(folder, device="cpu", **options), tiny.plain(folder)


def test_an_int4_latent_holds_a_fraction_of_the_models_own(tmp_path):
    """DeepSeek-V3's latent and rotary key, in one layer."""
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "qk_head_dim": 96}
    built = zoo.model("deepseek_v3", num_hidden_layers=1, max_position_embeddings=8192, **sizes)
    model, ids = pair(built, tmp_path, kv="int4")[0], tiny.ids(1, 8000)
    tiny.prefill(model, ids, cache := accel.new_cache(model))
    [own] = built(ids[:, :100], use_cache=True)[tiny.CACHE_KEYWORD].layers
    assert 80 * (own.keys.nbytes + own.values.nbytes) == 8000 * 576 * 2 > 3.5 * cache.nbytes


@pytest.mark.parametrize("size", [8, 40, 120, 512])
def test_any_head_size_runs(tmp_path, size):
    (model, plain), ids = pair(tiny.model(head_dim=size), tmp_path), tiny.ids(1, 90)
    expected = plain(ids).logits[:, 60:]
    assert error(decoded_logits(model, ids, 60), expected) < 2e-5
    quantized = accel.load(tmp_path, kv="int8", recent=4, device="cpu")
    assert 1e-4 < error(decoded_logits(quantized, ids, 60), expected) < 0.03


def test_longrope_goes_by_the_whole_input_in_every_chunk(tmp_path):
    rope = {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 8,
        "long_factor": [4.0] * 8,
    }
    built = zoo.model("phi3", rope_parameters=rope, original_max_position_embeddings=64)
    (model, plain), ids = pair(built, tmp_path, kv="int8"), tiny.ids(1, 100)
    assert error(model(ids).logits, plain(ids).logits) < 0.02
    exact, options = accel.load(tmp_path, draft="lookup", device="cpu"), {"eos_token_id": None}
    kept = {tiny.CACHE_KEYWORD: accel.new_cache(exact)}
    for length in (30, 100, 90, 30):
        expected = plain.generate(ids[:, :length], max_new_tokens=20, **options)
        assert torch.equal(
            exact.generate(ids[:, :length], max_new_tokens=20, **kept, **options), expected
        )
    with pytest.warns(accel.AccelWarning, match="RoPE scaling that changes"):
        crossing = exact.generate(ids[:, :55], max_new_tokens=20, **options)
    assert torch.equal(crossing, plain.generate(ids[:, :55], max_new_tokens=20, **options))


@pytest.mark.parametrize(
    ("kind", "changes", "layers"),
    [
        ("llama", {}, 4),
        ("smollm3", {}, 4),
        ("granite", {}, 4),
        ("granite", {"residual_multiplier": 0.5}, 0),
        ("llama", {"hidden_act": "relu"}, 0),
        ("helium", {}, 0),
        ("ministral3", {}, 0),
    ],
)
def test_only_layers_that_equal_the_fused_one_are_fused(tmp_path, kind, changes, layers):
    """Helium's RoPE is interleaved, and Ministral 3 scales its queries late in the context."""
    if kind == "ministral3":
        rope = zoo.config(kind).rope_parameters | {"original_max_position_embeddings": 64}
        changes = {"rope_parameters": rope}
    (model, plain), ids = pair(zoo.model(kind, **changes), tmp_path), tiny.ids(1, 90)
    assert sum(isinstance(module, FusedLayer) for module in model.modules()) == layers
    assert isinstance(model.model.layers[0].mlp, FusedMLP) == ("hidden_act" not in changes)
    assert error(decoded_logits(model, ids, 70), plain(ids).logits[:, 70:]) < 2e-5


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("deepseek_v3", "latent"), ("gpt_oss", "learned sinks"), ("gemma2", "soft cap")],
)
def test_a_feature_that_cannot_serve_a_model_is_refused_by_name(tmp_path, kind, cause):
    zoo.config(kind).save_pretrained(tmp_path)
    with pytest.raises(accel.AccelError, match=f"scan does not go with .*{cause}"):
        accel.load(tmp_path, scan="fathom")


def test_the_scan_serves_a_hybrid(tmp_path):
    options = {"scan": "fathom", "scan_from": 200, "scan_keys": 200, "scan_bits": 32}
    (model, plain), ids = pair(zoo.model("qwen3_5_text"), tmp_path, **options), tiny.ids(1, 220)
    assert 2e-5 < error(decoded_logits(model, ids, 200), plain(ids).logits[:, 200:]) < 0.1


def test_a_hidden_state_that_the_probe_cannot_see_is_refused(tmp_path):
    zoo.config("recurrent_gemma").save_pretrained(tmp_path)
    with pytest.raises(
        accel.AccelError, match=r"'recurrent_gemma' model is not supported: .*trial"
    ):
        accel.load(tmp_path)


@pytest.mark.filterwarnings("ignore:.*ruins this")
@pytest.mark.parametrize("kind", ["gemma4", "qwen3_5_moe", "qwen3_vl"])
def test_a_vision_wrapper_is_packed_and_refuses_images(tmp_path, kind):
    model, _ = pair(zoo.model(kind, image_token_id=299).float(), tmp_path / "in")
    ids = tiny.ids(1, 50)
    packed = accel.compress(
        tmp_path / "in",
        tmp_path / "out",
        weights="rrq",
        calibration_tokens=0,
        kv="int8",
        kv_transform="hadamard",
    )
    loaded = accel.load(packed, kv="exact", device="cpu")
    assert error(loaded(ids).logits, zoo.unpacked(tmp_path / "in", loaded)(ids).logits) < 2e-3
    assert all(
        runtime_of(model).anatomy.is_idle(name)
        for name, _ in model.named_parameters()
        if "vis" in name
    )
    for call in (model, model.generate):
        with pytest.raises(accel.AccelError, match=r"text alone.*pixel_values"):
            call(ids, pixel_values=torch.zeros(1, 3, 32, 32))
    with pytest.raises(accel.AccelError, match=r"text alone.*image"):
        model.generate(ids.index_fill(1, torch.tensor(3), 299), max_new_tokens=1)


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_vl"])
def test_a_vision_wrapper_drafts(tmp_path, kind, verify_everything):
    (model, plain), ids = pair(zoo.model(kind), tmp_path, draft="lookup"), torch.randint(3, (2, 40))
    options = {"max_new_tokens": 20, "suppress_tokens": list(range(3, tiny.VOCABULARY))}
    assert torch.equal(model.generate(ids, **options), plain.generate(ids, **options))
    assert accel.stats(model).accepted_tokens


def test_an_observer_sees_a_chunked_text_whole(tmp_path):
    seen, model = [], pair(zoo.model("llama4_text"), tmp_path)[0]
    ObservedTransformer(model).observe(range(3 * zoo.WINDOW), lambda _, x: seen.append(len(x.keys)))
    assert seen == [3 * zoo.WINDOW] * 4


@pytest.mark.filterwarnings("ignore:.*ruins this")
def test_mxfp4_experts_are_made_dense_and_can_be_packed(tmp_path):
    source = tiny.save(zoo.model("gpt_oss", intermediate_size=64), tmp_path / "in")
    tensors = safetensors.torch.load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16)).byte()
        tensors[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 122).byte()
    safetensors.torch.save_file(tensors, source / "model.safetensors", {"format": "pt"})
    config, ids = json.loads((source / "config.json").read_text()), tiny.ids(1, 30)
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (source / "config.json").write_text(json.dumps(config))
    dense = transformers.Mxfp4Config(dequantize=True)
    plain = transformers.AutoModelForCausalLM.from_pretrained(
        source, quantization_config=dense, dtype=torch.float32
    )
    expected = torch.nn.Module.float(plain)(ids).logits
    assert error(accel.load(source, device="cpu")(ids).logits, expected) < 2e-5
    for options in ({"weights": "rrq", "calibration_tokens": 0}, {"head": "int4"}):
        packed = accel.compress(source, tmp_path / "out", overwrite=True, **options)
        assert tiny.kl(accel.load(packed, device="cpu")(ids).logits, expected) < 0.02
