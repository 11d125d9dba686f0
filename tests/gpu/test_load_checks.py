"""What a load does on a device that it has not met."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch

import accel
from accel.runtime import kernel_checks
from quant.kernels import backends as kernel_backends
from tests import backends, tiny
from tests.host.test_bundles import FIXTURES
from tests.host.test_scoring import LOSSY
from tests.tiny import error

pytestmark = pytest.mark.slow

DEVICE = "cuda" if backends.HAS_GPU else "cpu"
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}


@pytest.fixture
def first_load(monkeypatch):
    monkeypatch.setattr(kernel_checks, "_passed", set())
    monkeypatch.setattr(kernel_backends, "_broken", {})
    return lambda: backends.running_in(backends.TRITON)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    base = tiny.save(tiny.model(**SMALL), tmp_path_factory.mktemp("small"))
    return accel.compress(
        base,
        base.with_name("small-packed"),
        weights="rrq",
        calibration_tokens=0,
        head="int4",
        device="cpu",
    )


def skipping(kernel):
    """Patches launches so that this kernel's do nothing."""
    from quant.kernels.gpu.launch import Launch

    run = Launch.run

    def patched(launch):
        if launch.kernel.fn.__name__ != kernel:
            run(launch)
        elif kernel == "prepare_rows":
            # Its first program divides the work, without which the next kernel reads out of bounds.
            run(launch._replace(grid=(1, 1)))

    return mock.patch.object(Launch, "run", patched)


@pytest.mark.parametrize(
    ("kernel", "options", "name"),
    [
        ("prepare_rows", {}, "attention"),
        ("attend_in_splits", {}, "attention"),
        ("compact_pool", {"evict": "window"}, "eviction"),
        ("score_keys", LOSSY["scanning"], "scan"),
        ("multiply_packed", {}, "packed product"),
    ],
)
def test_a_wrong_kernel_is_named_and_the_references_take_over(
    bundle, first_load, kernel, options, name
):
    if name == "scan" and backends.HAS_GPU:
        pytest.importorskip("cupy")
    ids = tiny.ids(1, 200)
    expected = accel.load(bundle, device="cpu", **options)(ids).logits
    with first_load(), skipping(kernel):
        with pytest.warns(accel.AccelWarning, match=f"references: the {name} kernel"):
            model = accel.load(bundle, device=DEVICE, dtype="float32", **options)
        assert error(model(ids.to(DEVICE)).logits.cpu(), expected) < 0.01
        model.generate(ids[:, :3].to(DEVICE), max_new_tokens=1)
    assert accel.stats(model).kernels == "reference"


def test_a_wrong_rotation_is_found(llama, tmp_path, first_load):
    options = {"weights": "int3", "calibration_tokens": 256, "device": "cpu"}
    bundle, ids = accel.compress(llama, tmp_path / "int3", **options), tiny.ids(1, 20)
    expected = accel.load(bundle, device="cpu", activation_bits=16)(ids).logits
    with first_load(), skipping("rotate_rows"):
        with pytest.warns(accel.AccelWarning, match="references: the packed product kernel"):
            model = accel.load(bundle, device=DEVICE, dtype="float32")
        assert error(model(ids.to(DEVICE)).logits.cpu(), expected) < 0.01


def test_right_kernels_pass_once_and_draw_no_random_number(bundle, first_load):
    options = {"kv": "int4", "evict": "window", "device": DEVICE}
    with first_load():
        state = torch.get_rng_state()
        model = accel.load(bundle, **options)
        assert torch.equal(torch.get_rng_state(), state)
        assert kernel_backends.backend_on(model.device) == backends.TRITON
        assert {key[0] for key in kernel_checks._passed} == {
            "attention",
            "eviction",
            "packed product",
        }
        with mock.patch("kvcache.checks.attention_error", side_effect=AssertionError):
            accel.load(bundle, **options)


@pytest.mark.parametrize("options", [*LOSSY.values(), {"draft": "lookup"}], ids=[*LOSSY, "drafts"])
def test_the_default_device_changes_nothing(llama, options):
    """Meta tensors mix with no others, just as a GPU's."""
    ids, results = tiny.ids(1, 200), []
    for default in (nullcontext(), torch.device("meta")):
        with default:
            results.append(accel.load(llama, device="cpu", **options)(ids).logits)
    assert torch.equal(*results)


@pytest.mark.parametrize("name", ["bundle", "evict/kvpop-delayed", "scan", "draft"])
def test_bundles_load_and_score_under_another_default_device(name):
    ids = tiny.ids(1, 340)
    with torch.device("meta"):
        actual = accel.load(FIXTURES / "v1" / name, device="cpu")(ids).logits
    assert torch.equal(actual, accel.load(FIXTURES / "v1" / name, device="cpu")(ids).logits)


def test_compressing_and_the_probe_work_under_another_default_device(llama, tmp_path):
    model, options = accel.load(llama, kv="int4", device="cpu"), {"head": "archead", "kv": "int4"}
    state = model.state_dict()
    with torch.device("meta"):
        model.load_state_dict(state)
        actual = accel.compress(llama, tmp_path / "a", device="cpu", **options)
    expected = accel.compress(llama, tmp_path / "b", device="cpu", **options)
    for name in ("kv.safetensors", "model.safetensors"):
        assert (actual / name).read_bytes() == (expected / name).read_bytes()


@backends.needs_triton
def test_every_launch_runs_on_its_tensors_device():
    from quant.kernels.gpu.launch import Launch

    events, tensor = mock.MagicMock(), torch.empty(1)
    with mock.patch("torch.cuda.device_of", events.device_of):
        Launch(events.kernel, (1,), (tensor,), {}).run()
    assert events.device_of.call_args.args[0] is tensor
    names = [call[0].rpartition(".")[2] for call in events.mock_calls]
    assert names.index("__enter__") < names.index("__getitem__()") < names.index("__exit__")
