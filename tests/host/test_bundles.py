import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import accel
from accel.compression.parts import describe
from accel.compression.stages.kv import KVPart
from accel.config.kv import KVSettings
from accel.hf.model import runtime_of
from accel.io.bundle import Bundle
from tests import tiny
from tests.tiny import decoded_logits, error

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "notes.txt"
    path.write_text(Path(json.__file__).read_text()[:3000])
    return path


@pytest.fixture(scope="module")
def original(llama, text, tmp_path_factory):
    return accel.compress(
        llama, tmp_path_factory.mktemp("out") / "b", kv="int2", recent=8, data=text
    )


@pytest.fixture
def bundle(original, tmp_path):
    return shutil.copytree(original, tmp_path / "bundle")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def edit_manifest(folder, change):
    manifest = json.loads((folder / "accel.json").read_text())
    change(manifest)
    (folder / "accel.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("version", ["v1"])
def test_released_bundles_open_whole(version):
    """These fixtures stand for what users have stored. Never regenerate them."""
    folder = FIXTURES / version
    recorded = safetensors.torch.load_file(folder / "expected.safetensors")
    model = accel.load(folder / "bundle", device="cpu")
    assert runtime_of(model).parts.kv.settings == KVSettings("k4v2", "balanced", 2, 8)
    logits = decoded_logits(model, recorded["ids"], 100)
    exact = tiny.plain(folder / "base")(recorded["ids"]).logits[:, 100:]
    assert error(logits, recorded["logits"]) < 0.2 * error(recorded["logits"], exact)


def test_a_released_bundle_keeps_its_draft():
    model = accel.load(FIXTURES / "v1" / "draft", device="cpu")
    assert list(runtime_of(model).sources) == ["lookup"]


@pytest.mark.parametrize("name", tiny.CONFIGS)
@pytest.mark.parametrize("transform", ["balanced", "oscar"])
@pytest.mark.slow
def test_a_calibrated_basis_is_undone_in_attention(checkpoint, text, tmp_path, name, transform):
    accel.compress(checkpoint(name), tmp_path, kv="int8", kv_transform=transform, data=text)
    model, ids = accel.load(tmp_path, recent=0, device="cpu"), tiny.ids(1, 120)
    expected = tiny.plain(checkpoint(name))(ids).logits[:, 100:]
    assert 1e-4 < error(decoded_logits(model, ids, 100), expected) < 0.05


def test_without_data_the_model_writes_the_same_text_each_time(llama, tmp_path):
    labels, state = set(), torch.get_rng_state()
    for name in "ab":
        accel.compress(llama, tmp_path / name, progress=lambda label, *_: labels.add(label))
    assert torch.equal(torch.get_rng_state(), state)
    first, second = (Bundle.open(tmp_path / name) for name in "ab")
    assert first.manifest == second.manifest
    assert KVPart.of(first).settings == KVSettings("int4", "balanced", 4, 128)
    assert first.manifest["parts"]["kv"]["calibration"]["positions"] == 1024
    assert "Writing text" in labels


def test_too_little_data_is_made_up_for(llama, tmp_path):
    (tmp_path / "few.jsonl").write_text('{"prompt": "Why?"}\n{"text": "A line of some length."}')
    with pytest.warns(accel.AccelWarning, match="own text is added"):
        folder = accel.compress(llama, tmp_path / "b", data=tmp_path / "few.jsonl")
    assert describe(Bundle.open(folder))["calibration"]["tokens"] > 4000


def test_options_override_a_bundles(bundle):
    def settings(**options):
        return runtime_of(accel.load(bundle, device="cpu", **options)).parts.kv.settings

    assert settings() == KVSettings("int2", "balanced", 4, 8)
    assert settings(kv="k8v4", sinks=0) == KVSettings("k8v4", "balanced", 0, 8)
    assert settings(kv="kv4-rl") == KVSettings("kv4-rl", "hadamard", 16, 128)
    assert settings(kv="exact").kv == "exact"
    with pytest.raises(accel.AccelError, match="oscar transform needs calibration"):
        settings(kv_transform="oscar")


def test_inspect_predicts_the_bytes_held(bundle):
    row = describe(Bundle.open(bundle))["cache_bytes"][0]
    model = accel.load(bundle, device="cpu")
    model.generate(tiny.ids(1, row["tokens"]), max_new_tokens=1)
    assert row["accel"] == accel.stats(model).kv_bytes


def test_int2_without_calibration_warns(llama):
    with pytest.warns(accel.AccelWarning, match="without calibration gives poor answers"):
        accel.load(llama, kv="int2", device="cpu")


@pytest.mark.parametrize("name", ["accel.json", "kv.safetensors"])
@pytest.mark.parametrize("share", [None, 0, 0.5, 0.99])
def test_a_truncated_bundle_is_refused(bundle, name, share):
    if share is None:
        (bundle / name).unlink()
    else:
        os.truncate(bundle / name, int(share * (bundle / name).stat().st_size))
    with pytest.raises(accel.AccelError, match=name):
        accel.load(bundle)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format_version=2), "version 2, newer"),
        (lambda m: m.update(format_version="1"), "no valid format_version"),
        (lambda m: m["parts"].update(future={}), "part 'future'"),
        (lambda m: m["parts"].update(draft={"settings": {"draft": "a/b"}}), "the draft 'a/b'"),
        (lambda m: m["parts"].update(draft={}), "lacks 'settings'"),
        (lambda m: m.pop("base"), "lacks 'base'"),
        (lambda m: m.update(parts=[]), "damaged"),
        (lambda m: m["parts"]["kv"]["settings"].update(kv="int3"), "unknown kv format"),
        (lambda m: m["base"]["geometry"].update(head_dim=64), "does not fit the geometry"),
    ],
)
def test_a_newer_or_damaged_manifest_is_refused(bundle, change, message):
    edit_manifest(bundle, change)
    with pytest.raises(accel.AccelError, match=message):
        accel.load(bundle)


def test_a_huge_or_deep_manifest_is_refused(bundle):
    (bundle / "accel.json").write_text("[" * 100_000)
    with pytest.raises(accel.AccelError, match="nested too deeply"):
        accel.load(bundle)
    os.truncate(bundle / "accel.json", 100_000_001)
    with pytest.raises(accel.AccelError, match="a JSON file may have 100,000,000"):
        accel.load(bundle)


def test_a_bundle_for_another_model_is_refused(bundle, checkpoint):
    with pytest.raises(accel.AccelError, match=r"another model.*head_dim is 32 there and 128"):
        accel.load(bundle, base=checkpoint("llama3"))
    with pytest.raises(accel.AccelError, match=r"another model.*the weights"):
        accel.load(bundle, base=checkpoint("llama", seed=1))


def test_a_moved_and_resharded_base_is_recognised(bundle, tmp_path):
    edit_manifest(bundle, lambda m: m["base"].update(id=str(tmp_path / "gone"), path="../gone"))
    with pytest.raises(accel.AccelError, match="no longer at"):
        accel.load(bundle)
    moved = tiny.save(tiny.model(), tmp_path / "moved", max_shard_size="50kB")
    assert accel.load(bundle, base=moved, device="cpu").name_or_path == str(moved)


def test_only_a_bundle_is_replaced_and_only_when_asked(llama, bundle):
    with pytest.raises(accel.AccelError, match="already holds a bundle"):
        accel.compress(llama, bundle, kv="kv4-rl")
    with pytest.raises(accel.AccelError, match="is not a bundle"):
        accel.compress(llama, llama, kv="kv4-rl", overwrite=True)
    accel.compress(llama, bundle, kv="kv4-rl", overwrite=True)
    assert KVPart.of(Bundle.open(bundle)).settings.kv == "kv4-rl"
    assert not (bundle / "kv.safetensors").exists()


def test_replacing_a_bundle_never_deletes_the_users_own_files(llama, bundle):
    (bundle / "notes.txt").write_text("mine")
    with pytest.raises(accel.AccelError, match=r"notes\.txt"):
        accel.compress(llama, bundle, kv="kv4-rl", overwrite=True)


@pytest.mark.parametrize("step", ["shutil.copyfile", "os.fsync", "pathlib.Path.rename"])
@pytest.mark.parametrize(
    ("failure", "raised"),
    [
        (OSError(errno.ENOSPC, "No space left"), accel.AccelError),
        (KeyboardInterrupt, KeyboardInterrupt),
    ],
)
def test_a_failed_write_keeps_the_old_bundle(llama, bundle, monkeypatch, step, failure, raised):
    rename = Path.rename

    def fail(*arguments):
        # The rename after which a write counts as done.
        if "rename" in step and arguments[0].name != "new":
            return rename(*arguments)
        raise failure

    before = contents(bundle.parent)
    monkeypatch.setattr(step, fail)
    with pytest.raises(raised):
        accel.compress(llama, bundle, kv="kv4-rl", overwrite=True)
    assert contents(bundle.parent) == before


def save_rotations(folder, shape=(32, 32), layers=2, version=1, **extra):
    folder.mkdir(exist_ok=True)
    rotations = torch.linalg.qr(torch.randn(2, layers, *shape)).Q
    for name, part in zip(("k_rotation_qqt.pt", "v_rotation_sst.pt"), rotations, strict=True):
        entries = {n: {"layer_id": n, "rotation": r} | extra for n, r in enumerate(part)}
        torch.save({"format_version": version, "layers": entries}, folder / name)
    return rotations


@pytest.mark.parametrize("shape", [(32, 32), (2, 32, 32)])
def test_oscars_rotation_files_are_imported(llama, tmp_path, shape):
    rotations = save_rotations(tmp_path, shape)
    made = accel.compress(llama, tmp_path / "b", kv="int2", rotations=tmp_path)
    opened = KVPart.of(Bundle.open(made))
    assert opened.settings.kv_transform == "oscar"
    assert torch.equal(opened.transforms[1].keys.encode.view(shape), rotations[0, 1])
    assert torch.equal(opened.transforms[0].values.encode.view(shape), rotations[1, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": (64, 64)}, r"shape \(64, 64\)"),
        ({"layers": 3}, "3 layers"),
        ({"version": 9}, "format_version is 9"),
        ({"rotation": torch.ones(32, 32)}, "not undone by its inverse"),
        ({"note": Path("not a tensor")}, "as plain tensors"),
    ],
)
def test_unfit_rotation_files_are_refused(llama, tmp_path, options, message):
    save_rotations(tmp_path, **options)
    with pytest.raises(accel.AccelError, match=message):
        accel.compress(llama, tmp_path / "b", rotations=tmp_path)
