"""`compress(low_rank=...)`, and its checkpoints in both ways of loading."""

import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import accel
from accel import AccelError, AccelWarning
from accel.cli.app import app
from accel.compression.weights import factoring
from accel.compression.weights.dense_checkpoint import DenseCheckpoint
from accel.compression.weights.sensitivity import sensitivities
from accel.compression.weights.streamed import StreamedModel
from accel.hf.layers import FusedLayer
from accel.io.checkpoint import Checkpoint
from accel.utils.progress import silent
from tests import tiny, zoo
from tests.packing import factored

pytestmark = pytest.mark.filterwarnings("ignore:.* ruins this model")
exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Gives a source's folder, and that of its low-rank form with these options."""
    source = functools.cache(lambda name: factored.source(tmp_path_factory.mktemp(name), name))

    @functools.cache
    def make(name="llama", **options):
        output = tmp_path_factory.mktemp("low") / name
        return source(name), factored.compress(source(name), output, **options)

    return make


def layer_parameters(folder):
    tensors = load_file(folder / "model.safetensors").items()
    return sum(x.numel() for name, x in tensors if ".layers." in name and x.ndim == 2)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("qwen2", {"weights": "int4", "low_rank_method": "sigmascale"}),
        ("gpt2", {"weights": "int3"}),
        exhaustive("llama", {"weights": "nvfp4"}),
        exhaustive("llama", {"weights": "rrq"}),
        exhaustive("llama", {"head": "archead"}),
        exhaustive("gemma3", {}),
    ],
    ids=str,
)
def test_a_bundle_computes_what_its_files_say(made, name, options):
    (source, folder), ids = made(name, **options), torch.randint(64, 90, (2, 30))
    assert any("right" in entry for entry in factored.entries(folder).values())
    expected = factored.expanded(source, folder)(ids).logits
    assert tiny.error(expected, tiny.plain(source)(ids).logits) < 0.5
    exact = {"shortlist": 0, "activation_bits": 16} if options else {}
    model = accel.load(folder, device="cpu", **exact)
    assert tiny.error(tiny.decoded_logits(model, ids, 10), expected[:, 10:]) < 5e-4
    stock, ours = (
        own(ids).logits for own in (tiny.plain(folder), accel.load(folder, device="cpu"))
    )
    assert tiny.error(stock.topk(3).values, ours.topk(3).values) < 1e-2


def test_the_share_is_met_on_disk_in_memory_and_in_inspect(made):
    source, folder = made()
    before, after = map(layer_parameters, (source, folder))
    assert 0.6 * before < after <= 0.7 * before
    dense, model = (accel.load(own, device="cpu") for own in (source, folder))
    assert all(isinstance(layer, FusedLayer) for layer in model.model.layers)
    # The MLP's 224 outputs are padded to 256, so memory shrinks by a little more than the files.
    saved = dense.get_memory_footprint() - model.get_memory_footprint()
    assert saved == pytest.approx(2 * (before - after), rel=0.2)
    shown = " ".join(CliRunner().invoke(app, ["inspect", str(folder)]).output.split())
    assert f"{before - after:,} weights fewer" in shown


def test_it_beats_a_plain_svd_of_the_same_ranks(made):
    (source, folder), ids = made(), torch.randint(64, 90, (4, 100))
    expected, plain = tiny.plain(source)(ids).logits, tiny.plain(source).requires_grad_(False)
    entries = factored.entries(folder)
    for right in {entry.get("right") for entry in entries.values()} - {None}:
        parts = [plain.get_submodule(x).weight for x in entries if entries[x].get("right") == right]
        basis = torch.linalg.svd(torch.cat(parts)).Vh[: entries[right]["outputs"]]
        for part in parts:
            part.copy_(part @ basis.T @ basis)
    ours = tiny.kl(tiny.plain(folder)(ids).logits, expected)
    assert ours < 0.8 * tiny.kl(plain(ids).logits, expected)


def test_sensitivities_predict_the_kl_of_noise(llama, tmp_path):
    source, text = DenseCheckpoint(Checkpoint.find(llama), True), tiny.ids(8, 128)
    streamed, model = StreamedModel(source, torch.device("cpu"), torch.float32), tiny.plain(llama)
    found = sensitivities(
        source, streamed, source.linears, text, tmp_path, functools.partial(silent, "")
    )
    expected = model(text).logits
    for name in source.linears[::2]:
        sizes = torch.rand(len(found[name].outputs)).square() / 20
        with model.get_submodule(name).register_forward_hook(
            lambda module, x, out, sizes=sizes: out + sizes * torch.randn_like(out)
        ):
            kl = tiny.kl(model(text).logits, expected)
        assert float(found[name].outputs @ sizes.square()) / 2 == pytest.approx(kl, rel=0.25)


def test_a_run_that_stops_resumes_with_the_same_result(made, tmp_path, monkeypatch):
    (source, expected), pack = made(), factoring.Factoring.pack

    def stopping(self, source, names, *more):
        if "layers.1.mlp" in names[0]:
            raise KeyboardInterrupt
        return pack(self, source, names, *more)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(factoring.Factoring, "pack", stopping)
        factored.compress(source, tmp_path / "out")
    monkeypatch.delattr(factoring, "sensitivities")
    monkeypatch.delattr(factoring.Factoring, "_spectra")
    folder = factored.compress(source, tmp_path / "out")
    tensors = (load_file(own / "model.safetensors") for own in (folder, expected))
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3_moe", {}),
        exhaustive("qwen3_moe", {"weights": "int8"}),
        *(exhaustive(kind, {}) for kind in ("gpt_oss", "deepseek_v3", "qwen3_5_moe_text")),
    ],
    ids=str,
)
def test_experts_stay_whole_and_say_so(tmp_path, kind, options):
    # Latent attention has a key for every head.
    keys = {"num_key_value_heads": 16} if "deepseek" in kind else {}
    model, ids = zoo.model(kind, hidden_size=256, num_attention_heads=16, **keys), tiny.ids(1, 20)
    source = tiny.save(model, tmp_path / "source")
    with pytest.warns(AccelWarning, match="experts stay whole"):
        folder = factored.compress(source, tmp_path / "out", low_rank=0.95, **options)
    names = [name for name, entry in factored.entries(folder).items() if "right" in entry]
    assert names
    assert not any(".experts." in name for name in names)
    logits = accel.load(folder, device="cpu")(ids).logits
    assert tiny.error(logits, tiny.plain(source)(ids).logits) < 0.5
    if not options:
        assert tiny.error(logits, factored.expanded(source, folder)(ids).logits) < 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"low_rank": 1.0}, "low_rank"),
        ({"low_rank": 0}, "low_rank"),
        ({"low_rank": 0.9}, "keep at least 100%"),
        ({"low_rank": 0.9, "calibration_tokens": 0}, "needs calibration_tokens"),
        ({"low_rank": 0.9, "low_rank_method": "svd"}, "choose from whitened, sigmascale"),
        ({"weights": "int4", "low_rank_method": "sigmascale"}, "choose low_rank"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_at_once(llama, tmp_path, options, message):
    with pytest.raises(AccelError, match=message):
        accel.compress(llama, tmp_path / "out", **options)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("change", [{"right": "absent"}, {"right": "lm_head"}, {"inputs": 32}])
def test_factors_that_do_not_fit_are_refused(made, tmp_path, change):
    folder = shutil.copytree(made()[1], tmp_path / "damaged")
    config = json.loads((folder / "config.json").read_text())
    modules = config["quantization_config"]["modules"]
    next(entry for entry in modules.values() if "right" in entry).update(change)
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(AccelError, match="quantization_config"):
        accel.load(folder)
