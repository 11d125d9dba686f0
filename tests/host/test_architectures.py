import json

import pytest
import torch
import transformers

import accel
from tests import tiny
from tests.tiny import decoded_logits, error

every_architecture = pytest.mark.parametrize("name", tiny.CONFIGS)


@every_architecture
def test_exact_logits_equal_transformers_float32(backend, checkpoint, name, recwarn):
    model, ids = accel.load(checkpoint(name), device="cpu"), tiny.ids(2, 150)
    expected = tiny.plain(checkpoint(name))(ids).logits
    assert error(model(ids).logits, expected) < 2e-5
    assert error(decoded_logits(model, ids, 100), expected[:, 100:]) < 2e-5
    announced = any(issubclass(warning.category, accel.AccelWarning) for warning in recwarn)
    assert announced == (backend in ("reference", "portable"))


@every_architecture
def test_exact_greedy_tokens_equal_transformers_float32(checkpoint, name):
    ids = tiny.ids(2, 70)
    mask = (torch.arange(70) >= torch.tensor([[0], [45]])).long()
    options = {"attention_mask": mask, "max_new_tokens": 70, "eos_token_id": None}
    expected = tiny.plain(checkpoint(name)).generate(ids, **options)
    assert torch.equal(
        accel.load(checkpoint(name), device="cpu").generate(ids, **options), expected
    )


@every_architecture
def test_fewer_bits_cost_more_accuracy(checkpoint, name):
    ids = tiny.ids(1, 200)
    expected = tiny.plain(checkpoint(name))(ids).logits[:, 150:]

    def error_of(kv):
        model = accel.load(checkpoint(name), kv=kv, recent=4, device="cpu")
        return error(decoded_logits(model, ids, 150), expected)

    assert 1e-4 < error_of("int8") < 0.03
    assert error_of("int8") < error_of("k8v4") < error_of("int4") < 0.35


@every_architecture
def test_a_saved_model_is_an_ordinary_checkpoint(checkpoint, name, tmp_path):
    model, plain = accel.load(checkpoint(name), device="cpu"), tiny.plain(checkpoint(name))
    model.save_pretrained(tmp_path)
    saved = tiny.plain(tmp_path)
    torch.testing.assert_close(saved.state_dict(), plain.state_dict(), atol=0, rtol=0)
    configs = [json.loads((f / "config.json").read_text()) for f in (tmp_path, checkpoint(name))]
    assert configs[0] == configs[1]
    assert model.num_parameters() == plain.num_parameters()


@every_architecture
def test_new_weights_take_effect(checkpoint, name):
    model, ids = accel.load(checkpoint(name), kv="int4", recent=4, device="cpu"), tiny.ids(1, 90)
    decoded_logits(model, ids, 80)
    model.load_state_dict(tiny.plain(checkpoint(name, seed=1)).state_dict())
    fresh = accel.load(checkpoint(name, seed=1), kv="int4", recent=4, device="cpu")
    assert torch.equal(decoded_logits(model, ids, 80), decoded_logits(fresh, ids, 80))


@every_architecture
def test_hidden_states_are_reported(checkpoint, name):
    ids = tiny.ids(1, 40)
    ours, theirs = (
        model(ids, output_hidden_states=True).hidden_states
        for model in (accel.load(checkpoint(name), device="cpu"), tiny.plain(checkpoint(name)))
    )
    assert all(error(a, b) < 2e-5 for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_sharded_checkpoints_of_other_dtypes_load(tmp_path, dtype):
    tiny.save(tiny.model("qwen3").to(dtype), tmp_path, max_shard_size="100kB")
    ids = tiny.ids(1, 40)
    logits = accel.load(tmp_path, device="cpu")(ids).logits
    assert error(logits, tiny.plain(tmp_path)(ids).logits) < 2e-5


def test_a_multimodal_gemma_answers_as_its_language_model(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 32}
    config = transformers.Gemma3Config(
        text_config=tiny.model("gemma3", final_logit_softcapping=None).config.to_dict(),
        vision_config=vision | {"num_attention_heads": 2},
        mm_tokens_per_image=4,
    )
    tiny.save(transformers.AutoModelForCausalLM.from_config(config), tmp_path)
    model, plain, ids = accel.load(tmp_path, device="cpu"), tiny.plain(tmp_path), tiny.ids(1, 60)
    assert error(decoded_logits(model, ids, 40), plain(ids).logits[:, 40:]) < 2e-5
    assert torch.equal(*(m.generate(ids, max_new_tokens=5) for m in (model, plain)))


def test_sliding_layers_stay_bounded(checkpoint):
    model = accel.load(checkpoint("mistral"), kv="int4", device="cpu")

    def held(tokens):
        model.generate(tiny.ids(1, tokens), max_new_tokens=2)
        return accel.stats(model).kv_bytes

    assert held(900) == held(200)


@pytest.mark.parametrize(
    ("context", "tokens", "start"),
    [(32768, 600, 0), (32768, 3000, 0), (1 << 20, 600, 0), (32768, 600, 30001)],
)
def test_a_large_key_bias_costs_little_accuracy(tmp_path, context, tokens, start):
    """Qwen2.5's keys have a bias of several hundred on RoPE's slowest channels."""
    ids, rope = tiny.ids(2, tokens), {"rope_type": "default", "rope_theta": 1e6}
    shape = {"use_sliding_window": False, "layer_types": None, "max_position_embeddings": context}

    def kl_with(size):
        built = tiny.model("qwen2", rope_parameters=rope, **shape)
        for layer in built.model.layers:
            layer.self_attn.k_proj.bias.data.view(2, 2, 32)[..., -4:] = size
        folder = tiny.save(built, tmp_path / str(size))
        model = accel.load(folder, kv="int4", device="cpu")
        assert {spec.format.keys.bits for spec in accel.new_cache(model).store.specs} == {4}
        cache, places = accel.new_cache(model), start + torch.arange(tokens)[None]
        tiny.prefill(model, ids[:, :-128], cache, position_ids=places[:, :-128])
        logits = tiny.forward(model, ids[:, -128:], cache, position_ids=places[:, -128:])
        return tiny.kl(
            logits, tiny.forward(tiny.plain(folder), ids, None, position_ids=places)[:, -128:]
        )

    assert kl_with(200) < 1.3 * kl_with(0)


def biased_qwen2(folder, size):
    """Qwen2.5's keys have a bias of several hundred on RoPE's slowest channels."""
    built = tiny.model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e8})
    for layer in built.model.layers:
        layer.self_attn.k_proj.bias.data.view(2, 2, 32)[..., -2:] = size
    return tiny.save(built, folder)


def test_a_large_key_bias_costs_no_accuracy(tmp_path):
    ids = tiny.ids(1, 200)

    def error_with(size):
        folder = biased_qwen2(tmp_path / str(size), size)
        logits = decoded_logits(accel.load(folder, kv="int4", recent=4, device="cpu"), ids, 150)
        return error(logits, tiny.plain(folder)(ids).logits[:, 150:])

    assert error_with(300) < 1.25 * error_with(0)


def test_a_layer_that_centring_cannot_save_keeps_wider_keys(tmp_path):
    built, ids = tiny.model("qwen2"), tiny.ids(1, 200)
    built.model.layers[1].self_attn.k_proj.bias.data[:2] = 300
    with pytest.warns(accel.AccelWarning, match=r"keep wider ones: 1 \(8 bits\)"):
        model = accel.load(tiny.save(built, tmp_path), kv="int4", recent=4, device="cpu")
    assert [spec.format.keys.bits for spec in accel.new_cache(model).store.specs] == [4, 8]
    assert decoded_logits(model, ids, 150).isfinite().all()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (transformers.BloomConfig(), "'bloom' model is not supported: it does not attend through"),
        (transformers.T5Config(), "'t5' architecture is not a decoder-only"),
        (transformers.BertConfig(num_hidden_layers=1), "bidirectional"),
        (transformers.PaliGemmaConfig(), "bidirectional"),
        (transformers.Gemma2Config(use_bidirectional_attention=True), "bidirectional"),
        (transformers.LlamaConfig(num_hidden_layers=1, head_dim=1024), "head size 1024"),
        (transformers.DeepseekV32Config(num_hidden_layers=1), "sparse indexer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, config, message):
    config.save_pretrained(tmp_path)
    with pytest.raises(accel.AccelError, match=message):
        accel.load(tmp_path)


def test_other_models_are_unaffected(llama):
    earlier, ids = tiny.plain(llama), tiny.ids(1, 20)
    expected = earlier.generate(ids, max_new_tokens=10)
    accel.load(llama, kv="int4", device="cpu").generate(ids, max_new_tokens=3)
    for plain in (earlier, tiny.plain(llama)):
        output = plain.generate(ids, max_new_tokens=10, return_dict_in_generate=True)
        assert torch.equal(output.sequences, expected)
        assert type(output.past_key_values) is transformers.DynamicCache
        assert type(plain.lm_head) is torch.nn.Linear
    with pytest.raises(accel.AccelError, match=r"did not come from accel\.load"):
        accel.new_cache(earlier)
