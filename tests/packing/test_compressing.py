"""`accel.compress` with a head or weights: what it writes, refuses and leaves alone."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import accel
from accel import AccelError, AccelWarning
from accel.compression.parts import describe
from accel.io.bundle import Bundle
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:.* ruins this model")
PLAIN = {"weights": "rrq", "calibration_tokens": 0}
UP = "model.layers.1.mlp.up_proj.weight"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def rewritten(change):
    def spoil(path):
        tensors = {name: x.clone() for name, x in load_file(path).items()}
        change(tensors)
        save_file(tensors, path, {"format": "pt"})

    return spoil


@pytest.mark.parametrize("options", [{"weights": "rrq"}, {"head": "int4"}], ids=str)
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (rewritten(lambda t: t.pop(UP)), f"lacks the tensor {UP}"),
        (rewritten(lambda t: t.update({UP: t[UP][1:]})), f"{UP} .* has shape"),
        (rewritten(lambda t: t[UP][3, 4].fill_(torch.inf)), f"{UP} .* is not finite"),
        (rewritten(lambda t: t["model.norm.weight"][0].fill_(torch.nan)), "norm.* is not finite"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated"),
    ],
)
def test_a_bad_source_leaves_everything_as_it_was(llama, packed, tmp_path, spoil, message, options):
    source, earlier = (
        shutil.copytree(llama, tmp_path / "source"),
        shutil.copytree(packed(weights="rrq"), tmp_path / "out"),
    )
    spoil(source / "model.safetensors")
    before = contents(tmp_path)
    with pytest.raises(AccelError, match=message):
        accel.compress(source, earlier, overwrite=True, **options)
    assert contents(tmp_path) == before


def test_a_failure_halfway_leaves_the_earlier_output(llama, packed, tmp_path):
    source, earlier = (
        shutil.copytree(llama, tmp_path / "source"),
        shutil.copytree(packed(head="archead"), tmp_path / "out"),
    )
    rewritten(lambda t: t[UP][3, 4].fill_(1e9))(source / "model.safetensors")
    before = contents(tmp_path)
    with pytest.raises(AccelError, match=r"cannot pack .*up_proj: .* too large"):
        accel.compress(source, earlier, weights="rrq", overwrite=True)
    assert contents(tmp_path) == before
    assert accel.load(accel.compress(llama, earlier, weights="rrq", overwrite=True), weight_bits=6)
    (earlier / "notes.txt").touch()
    with pytest.raises(AccelError, match=r"would delete notes\.txt"):
        accel.compress(llama, earlier, weights="rrq", overwrite=True)


def test_a_checkpoint_is_not_compressed_twice_nor_onto_itself(llama, packed, tmp_path):
    once = shutil.copytree(packed(weights="rrq"), tmp_path / "once")
    with pytest.raises(AccelError, match="already a bundle"):
        accel.compress(once, tmp_path / "twice", head="archead")
    (once / "accel.json").unlink()
    with pytest.raises(AccelError, match="already compressed"):
        accel.compress(once, tmp_path / "twice", head="archead")
    with pytest.raises(AccelError, match="is not a bundle"):
        accel.compress(llama, llama, weights="rrq", overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["once"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {"head": "arc"}, "unknown head 'arc'"),
        ("llama", {"weights": "gptq"}, "unknown weights"),
        ("llama", {"embedding": "packed"}, "applies to a packed head"),
        ("llama", {"weight_bits": 4}, "applies to packed weights"),
        ("llama", {"weights": "int4", "max_weight_bits": 4}, "of the nested format"),
        ("llama", {"weights": "rrq", "weight_bits": 8, "max_weight_bits": 6}, "is above max_"),
        ("llama", {"weights": "nvfp4", "weight_rotation": "hadamard"}, "applies to integer"),
        ("llama", {"weights": "int4", "calibration_tokens": -1}, "calibration_tokens"),
        ("llama", {"head": "int4", "calibration_tokens": 2048}, "applies to calibrated weights"),
        ("llama", PLAIN | {"head": "archead"}, "archead needs calibration_tokens"),
        ("llama", PLAIN | {"data": __file__}, "plain rounding needs no calibration"),
        ("qwen3", {"head": "int4", "embedding": "packed"}, "applies to tied tables"),
    ],
)
def test_options_that_do_not_apply_are_refused(checkpoint, tmp_path, name, options, message):
    with pytest.raises(AccelError, match=message):
        accel.compress(checkpoint(name), tmp_path / "out", **options)


def test_shards_in_and_out_give_the_same_model_which_needs_no_base(packed, tmp_path, monkeypatch):
    source, ids = (
        tiny.save(tiny.model(), tmp_path / "source", max_shard_size="40KB"),
        tiny.ids(1, 9),
    )
    expected = accel.load(packed(weights="rrq"))(ids).logits
    monkeypatch.setattr("accel.io.shards.SHARD_BYTES", 30000)
    folder = accel.compress(source, tmp_path / "out", weights="rrq")
    assert min(len(list(own.glob("model-*"))) for own in (source, folder)) > 3
    shutil.rmtree(source)
    assert torch.equal(accel.load(folder)(ids).logits, expected)


def test_a_ruinous_width_is_announced_when_it_is_made_and_when_it_is_read(tmp_path):
    model = tiny.model()
    model.model.norm.weight.data *= 4
    with pytest.warns(AccelWarning, match="ruins") as caught:
        folder = accel.compress(
            tiny.save(model, tmp_path / "source"), tmp_path / "out", weights="rrq", weight_bits=2
        )
    assert [
        bits for bits in "268" if any(f"weight_bits={bits}" in str(w.message) for w in caught)
    ] == ["2"]
    with pytest.warns(AccelWarning, match="weight_bits=2 ruins"):
        accel.load(folder)


def test_inspect_reports_net_bytes(llama, packed):
    def report(**options):
        return json.loads(json.dumps(describe(Bundle.open(packed(**options)))))["packed"]

    beside, alone = report(head="archead"), report(head="archead", embedding="packed")
    source = sum(x.nbytes for x in load_file(llama / "model.safetensors").values())
    assert beside["widths"][0]["bytes"] == source + beside["head_bytes"]
    assert (
        alone["widths"][0]["bytes"] == source + alone["head_bytes"] - alone["head_bfloat16_bytes"]
    )
    widths = report(weights="rrq")["widths"]
    assert (
        sorted(widths, key=lambda row: row["bytes"])
        == sorted(widths, key=lambda row: -row["kl"])
        == widths
    )
