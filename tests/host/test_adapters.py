"""LoRA adapters and models that are loaded already, against PEFT on plain transformers."""

import peft
import pytest
import safetensors.torch
import torch
import transformers

import accel
from accel.hf.cache import CACHE_KEYWORD
from tests import tiny, zoo
from tests.tiny import decoded_logits, error


def adapter_for(source, folder, targets="all-linear", **options):
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)
    adapted = peft.get_peft_model(tiny.plain(source), config).eval()
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize("kind", ["llama", "deepseek_v3", "qwen3_5_text"])
@pytest.mark.parametrize("way", ["adapter", "peft after", "peft before"])
def test_an_adapter_gives_pefts_own_logits(tmp_path, kind, way):
    source, ids = tiny.save(zoo.model(kind), tmp_path / "base"), tiny.ids(1, 60)
    targets = ["kv_b_proj", "o_proj"] if kind == "deepseek_v3" else "all-linear"
    adapted = adapter_for(source, folder := tmp_path / "lora", targets)
    if way == "adapter":
        model = accel.load(source, adapter=folder, device="cpu")
    elif way == "peft after":
        model = peft.PeftModel.from_pretrained(accel.load(source, device="cpu"), folder)
    else:
        model = accel.load(peft.PeftModel.from_pretrained(tiny.plain(source), folder))
    expected = adapted(ids).logits[:, 40:]
    assert (
        error(decoded_logits(model, ids, 40), expected)
        < 2e-5
        < 0.05
        < error(tiny.plain(source)(ids).logits[:, 40:], expected)
    )
    assert torch.equal(*(m.generate(input_ids=ids, max_new_tokens=8) for m in (model, adapted)))


def test_an_adapter_goes_on_packed_weights_without_a_dense_copy(llama, tmp_path):
    adapted, ids = adapter_for(llama, tmp_path / "lora"), tiny.ids(1, 40)
    packed = accel.compress(llama, tmp_path / "packed", weights="rrq", calibration_tokens=0)
    bare, model = (accel.load(packed, device="cpu", adapter=x) for x in (None, tmp_path / "lora"))
    assert (
        error(model(ids).logits, adapted(ids).logits)
        < 0.05
        < error(bare(ids).logits, adapted(ids).logits)
    )
    own = sum(x.nbytes for name, x in adapted.named_parameters() if "lora" in name)
    assert model.get_memory_footprint() == bare.get_memory_footprint() + own
    with pytest.raises(accel.AccelError, match="cannot be saved"):
        accel.load(llama, adapter=tmp_path / "lora", device="cpu").save_pretrained(tmp_path / "out")


def test_switching_an_adapter_off_takes_effect_and_a_cache_notices(tmp_path):
    source, ids = tiny.save(zoo.model("deepseek_v3"), tmp_path / "base"), tiny.ids(1, 40)
    adapter_for(source, tmp_path / "lora", ["kv_b_proj"])
    model = peft.PeftModel.from_pretrained(accel.load(source, device="cpu"), tmp_path / "lora")
    tiny.forward(model, ids[:, :5], cache := accel.new_cache(model))
    with model.disable_adapter():
        assert error(decoded_logits(model, ids, 20), tiny.plain(source)(ids).logits[:, 20:]) < 2e-5
        with pytest.raises(accel.AccelError, match="other weights"):
            model(ids, **{CACHE_KEYWORD: cache})
    with pytest.raises(accel.AccelError, match="cannot merge an adapter"):
        model.merge_and_unload()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(min(t)), "it lacks"),
        (
            lambda t: t.update({min(t).replace("layers.0", "layers.9"): t[min(t)].clone()}),
            "no place for",
        ),
        (lambda t: t.update({min(t): torch.zeros(4, 5)}), "cannot apply the adapter"),
    ],
)
def test_an_adapter_for_another_model_is_refused(llama, tmp_path, change, message):
    adapter_for(llama, tmp_path)
    change(tensors := safetensors.torch.load_file(path := tmp_path / "adapter_model.safetensors"))
    safetensors.torch.save_file({name: x.clone() for name, x in tensors.items()}, path)
    with pytest.raises(accel.AccelError, match=message):
        accel.load(llama, adapter=tmp_path, device="cpu")
    with pytest.raises(accel.AccelError, match="give its base model, and this as adapter"):
        accel.load(tmp_path)


def test_a_loaded_model_is_converted_in_place_and_its_tensors_stay_whole(llama):
    given, ids = (
        transformers.AutoModelForCausalLM.from_pretrained(llama, device_map="cpu"),
        tiny.ids(1, 200),
    )
    state = given.state_dict()
    before = {name: x.clone() for name, x in state.items()}
    assert accel.load(given, kv="int4", draft="auto") is given
    by_name = accel.load(llama, kv="int4", device="cpu")
    assert torch.equal(decoded_logits(given, ids, 180), decoded_logits(by_name, ids, 180))
    torch.testing.assert_close(state, before, atol=0, rtol=0)
    with pytest.raises(accel.AccelError, match="already"):
        accel.load(given)


def test_a_loaded_vision_model_runs_as_it_is():
    given, ids = zoo.model("qwen3_5").float(), tiny.ids(1, 40)
    expected = given.generate(ids, max_new_tokens=8)
    assert torch.equal(accel.load(given).generate(ids, max_new_tokens=8), expected)


@pytest.mark.parametrize(
    ("source", "message"),
    [(lambda: 3, "not a int"), (lambda: tiny.model().model, "cannot generate")],
)
def test_other_objects_are_refused(source, message):
    with pytest.raises(accel.AccelError, match=message):
        accel.load(source())


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [("llama", {"use_dora": True}, "DoRA"), ("qwen3_moe", {}, "a LoRA on experts")],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_cannot_run_is_refused_on_every_way(tmp_path, kind, options, cause):
    source, ids = tiny.save(zoo.model(kind), tmp_path / "base"), tiny.ids(1, 9)
    adapted = adapter_for(source, folder := tmp_path / "lora", **options)
    expected = adapted(ids).logits
    for attempt in (
        lambda: accel.load(source, adapter=folder),
        lambda: accel.load(adapted),
        lambda: peft.PeftModel.from_pretrained(accel.load(source, device="cpu"), folder)(ids),
    ):
        with pytest.raises((accel.AccelError, ValueError), match=f"{cause}|has no values"):
            attempt()
    assert error(accel.load(adapted.merge_and_unload())(ids).logits, expected) < 2e-5


def test_an_adapter_for_each_row_is_refused(llama, tmp_path):
    model = accel.load(adapter_for(llama, tmp_path))
    with pytest.raises(accel.AccelError, match="adapter_names"):
        model.generate(tiny.ids(1, 9), adapter_names=["__base__"], max_new_tokens=1)


def test_saved_modules_of_an_adapter_take_effect(tmp_path):
    source, ids = tiny.save(zoo.model("llama"), tmp_path / "base"), tiny.ids(1, 9)
    adapted = adapter_for(source, tmp_path / "lora", ["q_proj"], modules_to_save=["lm_head"])
    adapted.lm_head.modules_to_save["default"].weight.data *= 2
    expected = adapted(ids).logits
    assert error(accel.load(adapted)(ids).logits, expected) < 2e-5


@pytest.mark.parametrize(
    "change",
    [
        lambda layers: setattr(layers[0].self_attn, "scaling", 0.1),
        lambda layers: setattr(layers[1].mlp, "act_fn", torch.nn.ReLU()),
        lambda layers: layers.pop(1),
    ],
)
def test_a_loaded_model_that_its_config_does_not_describe_is_refused(llama, change):
    change((given := tiny.plain(llama)).model.layers)
    with pytest.raises(accel.AccelError, match="is not what the model's config gives"):
        accel.load(given)


def test_a_loaded_model_keeps_its_hooks_and_its_dtype(llama):
    given, ids = tiny.plain(llama), tiny.ids(1, 30)
    given.model.layers[0].mlp.register_forward_hook(lambda module, x, out: 2 * out)
    given.model.layers[1].self_attn.o_proj.register_forward_hook(lambda module, x, out: -out)
    expected = given(ids).logits[:, 20:]
    with pytest.raises(accel.AccelError, match="give dtype to from_pretrained"):
        accel.load(given, dtype="bfloat16")
    assert error(decoded_logits(accel.load(given), ids, 20), expected) < 2e-5
