"""Models on several devices."""

import subprocess
import sys

import pytest
import torch

import accel
from accel.hf import device_map
from accel.io.checkpoint import Checkpoint
from tests import manual, tiny, zoo


@pytest.mark.parametrize("device_map", ["auto", "cpu", {"model": "cpu", "lm_head": "cpu"}])
def test_a_device_map_of_one_device_changes_nothing(llama, device_map):
    if device_map == "auto" and torch.cuda.is_available():
        pytest.skip("auto would choose the GPU")
    ids, models = (
        tiny.ids(1, 20),
        (accel.load(llama, device_map=device_map), accel.load(llama, device="cpu")),
    )
    assert torch.equal(*(model(ids).logits for model in models))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": {"": "cpu", "model.layers.1": "disk"}}, "on the disk"),
        ({"device_map": {"": "cpu", "model.blocks": "cpu"}}, "names 'model.blocks'"),
        ({"device_map": {"model.layers": "cpu"}}, "gives model.embed_tokens no device"),
        ({"device_map": "everywhere"}, "cannot use the device 'everywhere'"),
        ({"device_map": {"": "meta"}}, "cannot use the device 'meta'"),
        ({"device_map": ["cpu"]}, "cannot use the device"),
        ({"device_map": "cpu", "device": "cpu"}, "not both"),
    ],
)
def test_a_bad_device_map_is_refused(llama, options, message):
    with pytest.raises(accel.AccelError, match=message):
        accel.load(llama, **options)


@pytest.mark.slow
def test_a_model_split_over_two_devices_gives_the_same_logits(tmp_path):
    command = [sys.executable, "-m", "tests.host.second_device", str(tmp_path)]
    done = subprocess.run(command, cwd=manual.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


def plan(monkeypatch, folder, strategy, free):
    """The device of each module, if these devices had so many bytes free."""
    for name, fake in {
        "get_max_memory": lambda given=None: dict(given or free),
        "get_torch_accelerator_backend": lambda: ("cuda", torch.cuda),
    }.items():
        monkeypatch.setattr(f"accelerate.utils.modeling.{name}", fake, raising=False)
    monkeypatch.setattr(device_map, "usable_device", torch.device)
    checkpoint = Checkpoint.find(folder)
    planned = device_map.planned(checkpoint.load_plain("auto"), checkpoint.anatomy, strategy)
    return {name: str(device) for name, device in planned.items()}


def layers_of(planned):
    return [planned[name] for name in planned if name.endswith("self_attn.o_proj")]


@pytest.mark.filterwarnings("ignore:.*ruins this")
@pytest.mark.parametrize("kind", ["llama", "glm4_moe"])
def test_a_strategy_counts_packed_bytes(tmp_path, monkeypatch, kind):
    source = tiny.save(zoo.model(kind, num_hidden_layers=8), tmp_path / "source")
    packed = accel.compress(
        source, tmp_path / "packed", weights="rrq", calibration_tokens=0, device="cpu"
    )
    size = accel.load(packed, device="cpu").get_memory_footprint()
    planned = plan(monkeypatch, packed, "sequential", {0: size * 3 // 4, 1: size, "cpu": size})
    layers = layers_of(planned)
    assert layers == sorted(layers)
    assert set(layers) == {"cuda:0", "cuda:1"}
    with pytest.raises(accel.AccelError, match="does not fit the free memory"):
        plan(monkeypatch, packed, "sequential", {0: size // 3, "cpu": size // 3})


def test_auto_shares_the_layers_out_and_leaves_a_vision_tower_behind(tmp_path, monkeypatch):
    model = zoo.model("gemma3")
    source, free = tiny.save(model, tmp_path / "wrapper"), 10**9
    planned = plan(monkeypatch, source, "auto", {0: free, 1: free, "cpu": free})
    assert set(layers_of(planned)) == {"cuda:0", "cuda:1"}
    assert planned["lm_head"] == planned["model.language_model.embed_tokens"]
    assert not any("vision" in name for name in planned)
    text = model.model.language_model.get_memory_footprint()
    assert model.get_memory_footprint() > 1.5 * text
    planned = plan(monkeypatch, source, "sequential", {0: text * 7 // 5, "cpu": free})
    assert set(planned.values()) == {"cuda:0"}
