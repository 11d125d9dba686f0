"""Checkpoints that other tools have quantized, on the pretended GPU."""

import json
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.quantizers import auto
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

import accel
from accel.io.checkpoint import Checkpoint
from accel.io.third_party import HUB_KERNELS, Loading
from tests import tiny
from tests.card import Card
from tests.host import third_party
from tests.tiny import error

pytestmark = pytest.mark.slow

CUDA, CPU = torch.device("cuda:0"), torch.device("cpu")


@pytest.fixture(autouse=True)
def no_hub_kernels(monkeypatch):
    monkeypatch.delenv(HUB_KERNELS, raising=False)
    refusal = mock.Mock(side_effect=AssertionError("a kernel was asked of the hub"))
    for name in ("get_kernel", "kernelize"):
        monkeypatch.setattr(f"transformers.integrations.hub_kernels.{name}", refusal, raising=False)
    monkeypatch.setattr("transformers.modeling_utils.kernelize", refusal, raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def logits_on_card(model, ids):
    return model(ids.to(CUDA)).logits.cpu().float()


def up_projection(model):
    return model.model.layers[0].mlp.up_proj


@pytest.mark.parametrize(
    ("preset", "weights", "name", "grid"),
    [
        ("W4A16", {}, "llama", (4, 64)),
        ("W4A16_ASYM", {"group_size": 32}, "qwen2", (4, 32)),
        ("W4A16_ASYM", {"num_bits": 2}, "llama", (2, 64)),
        (
            "W8A16",
            {"strategy": "channel", "group_size": None, "symmetric": False},
            "llama",
            (8, 64),
        ),
    ],
)
def test_integer_weights_keep_their_codes_on_our_kernel(tmp_path, preset, weights, name, grid):
    source = third_party.compressed_tensors(tmp_path, preset, name, weights=weights)
    expected = Checkpoint.find(source).load_plain(torch.float32)(ids := tiny.ids(1, 6)).logits
    with Card() as card:
        model = accel.load(source, dtype="float32")
        with card.counting() as counts:
            assert error(logits_on_card(model, ids), expected) < 5e-3
        assert up_projection(model).matrix.grid[:2] == grid
    assert counts.launches.count("multiply_packed") == 7 * model.config.num_hidden_layers


def test_integer_weights_also_run_on_the_cpu_of_a_device_map(tmp_path):
    source = third_party.compressed_tensors(tmp_path, "W4A16", weights={"group_size": 32})
    expected = accel.load(source, dtype="float32", device="cpu")(ids := tiny.ids(1, 6)).logits
    with Card():
        model = accel.load(source, dtype="float32", device_map={"": 0, "model.layers.0": "cpu"})
        assert error(logits_on_card(model, ids), expected) < 5e-3
    assert up_projection(model).matrix.data.is_cpu


@pytest.mark.parametrize(
    ("preset", "weights", "capability"),
    [("W4A16", {"group_size": 16}, (9, 0)), ("W8A8", {}, (9, 0)), ("FP8_DYNAMIC", {}, (8, 0))],
)
def test_compressed_layers_without_a_kernel_say_that_they_are_dense(
    tmp_path, preset, weights, capability
):
    source = third_party.compressed_tensors(tmp_path, preset, weights=weights)
    with Card(capability=capability), pytest.warns(accel.AccelWarning) as caught:
        model = accel.load(source)
    assert {x.device for x in (*model.parameters(), *model.buffers())} == {CUDA}
    assert any("layers are made dense on the GPU" in str(x.message) for x in caught)


def test_compressed_fp8_runs_on_torchs_product(tmp_path):
    if "use_optimized_inference" not in transformers.CompressedTensorsConfig.__doc__:
        pytest.skip("this transformers has no FP8 product for compressed-tensors")
    source = third_party.compressed_tensors(tmp_path, "FP8_DYNAMIC")
    x = torch.randn(3, 128)
    with pytest.warns(accel.AccelWarning, match="that tool's kernels"):
        expected = up_projection(accel.load(source, device="cpu"))(x)
    with Card() as card:
        with pytest.warns(accel.AccelWarning, match="that tool's kernels"):
            layer = up_projection(accel.load(source))
        given = x.to(CUDA, torch.bfloat16)
        with card.strictly(), card.counting() as counts:
            actual = layer(given)
        assert error(actual.cpu().float(), expected) < 0.03
        assert layer.matrix.nbytes < 1.1 * 256 * 128
    assert any("scaled_mm" in name for name in counts.operators)


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
def test_fp8_is_made_dense_unless_the_hubs_kernels_are_asked_for(tmp_path, capability):
    (source, dense), ids = third_party.per_tensor_fp8(tmp_path), tiny.ids(1, 6)
    with Card(capability=capability):
        with pytest.warns(accel.AccelWarning, match="weights are made dense") as caught:
            model = accel.load(source, dtype="float32")
        assert error(logits_on_card(model, ids), dense(ids).logits) < 0.02
        assert (HUB_KERNELS in str(caught[0].message)) == (capability == (9, 0))
        # A GPU in the machine changes nothing for a model on the CPU.
        assert error(accel.load(source, device="cpu")(ids).logits, dense(ids).logits) < 0.02


def test_fp8_keeps_its_codes_if_the_hubs_kernels_are_asked_for(tmp_path, monkeypatch):
    source, _ = third_party.per_tensor_fp8(tmp_path)
    monkeypatch.setenv(HUB_KERNELS, "YES")
    with Card(), pytest.warns(accel.AccelWarning, match="that tool's kernels"):
        codes = up_projection(accel.load(source)).matrix.tensors()[0]
    assert (codes.dtype, codes.device) == (torch.float8_e4m3fn, CUDA)


@pytest.mark.parametrize("method", ["eetq", "nvfp4"])
def test_a_format_that_only_the_hubs_kernels_run_must_be_asked_for(card, monkeypatch, method):
    with pytest.raises(ValueError, match=f"need code from the hub; set {HUB_KERNELS}"):
        Loading({"quant_method": method}, {"": CUDA}, None)
    monkeypatch.setenv(HUB_KERNELS, "1")
    assert Loading({"quant_method": method}, {"": CUDA}, None).keywords == {"device_map": {"": 0}}


class ToyLinear(nn.Module):
    """As GPTQ's and AWQ's layers, it has only buffers, and a scratch tensor that does not move."""

    def __init__(self, layer):
        super().__init__()
        self.register_buffer("codes", torch.empty(layer.weight.shape, dtype=torch.int8))
        self.register_buffer("step", torch.empty(()))

    def forward(self, x):
        return F.linear(x, (self.codes * self.step + self.scratch).to(x.dtype))


class ToyConfig(QuantizationConfigMixin):
    def __init__(self, **fields):
        vars(self).update(fields)


class ToyQuantizer(HfQuantizer):
    requires_calibration, is_trainable = True, False

    def _process_model_before_weight_loading(self, model, device_map, **unused):
        model.chosen_for = device_map
        for name, module in list(model.named_modules()):
            if name.endswith("_proj"):
                model.set_submodule(name, ToyLinear(module))

    def _process_model_after_weight_loading(self, model, **unused):
        for module in model.modules():
            if isinstance(module, ToyLinear):
                module.scratch = module.step.new_zeros(1)

    def is_serializable(self):
        return False


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """Gives the folder, and the dense model that it stands for."""
    monkeypatch.setitem(auto.AUTO_QUANTIZER_MAPPING, "toy", ToyQuantizer)
    monkeypatch.setitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "toy", ToyConfig)
    model = tiny.model(**third_party.SIZES).float()
    tensors = load_file(tiny.save(model, folder := tmp_path / "toy") / "model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        step = (weight := tensors.pop(name)).abs().max() / 127
        tensors[name.replace("weight", "codes")] = (codes := (weight / step).round()).char()
        tensors[name.replace("weight", "step")] = step
        model.get_parameter(name).data = codes * step
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "toy"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, model


@pytest.mark.filterwarnings("ignore:.*that tool's kernels")
@pytest.mark.parametrize(
    ("options", "chosen_for"),
    [({}, {"": 0}), ({"device_map": "auto"}, "auto"), ({"device": "cpu"}, {"": "cpu"})],
)
def test_a_library_is_told_where_its_layers_will_run(toy, options, chosen_for):
    (source, dense), ids = toy, tiny.ids(1, 6)
    with Card():
        model = accel.load(source, **options)
        assert model.chosen_for == chosen_for
        assert error(model(ids.to(model.device)).logits.cpu(), dense(ids).logits) < 1e-3
    assert model.device == (CPU if "device" in options else CUDA)


@pytest.mark.filterwarnings("ignore:.*that tool's kernels")
def test_a_packed_head_follows_a_librarys_layers(toy, tmp_path):
    packed, ids = (
        accel.compress(toy[0], tmp_path / "out", head="int4", device="cpu"),
        tiny.ids(1, 6),
    )
    expected = accel.load(packed, device="cpu")(ids).logits
    with Card():
        assert error(logits_on_card(accel.load(packed, device_map="auto"), ids), expected) < 1e-3


def test_a_librarys_layers_do_not_spill_to_the_cpu(toy, monkeypatch):
    free = {0: toy[1].get_memory_footprint() // 4, "cpu": 1 << 30}
    monkeypatch.setattr(
        "transformers.integrations.accelerate.get_max_memory", lambda *_: dict(free)
    )
    with Card():
        with pytest.raises(accel.AccelError, match="cannot be split between a GPU and the CPU"):
            accel.load(toy[0], device_map={"": 0, "lm_head": "cpu"})
        with pytest.raises(accel.AccelError, match="does not fit the free memory"):
            accel.load(toy[0], device_map="sequential")


def test_the_plain_model_loads_on_a_device(toy, llama):
    with Card():
        plain, quantized = (Checkpoint.find(x).load_plain(device=CUDA) for x in (llama, toy[0]))
    assert (plain.device, quantized.device, quantized.chosen_for) == (CUDA, CUDA, {"": 0})
