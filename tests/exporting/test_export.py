"""What `export` refuses, and how it treats files."""

import json
import re
import resource

import pytest
import torch
from safetensors.torch import save_file

import accel
from accel import AccelError
from accel.io import shards
from tests import tiny
from tests.commands.running import in_process
from tests.exporting import models
from tests.exporting.models import config_of, llama, pack, tensors_of

pytestmark = pytest.mark.filterwarnings("ignore:.*ruins this model")
DOWN = "model.layers.1.mlp.down_proj"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_json(path, change):
    change(fields := json.loads(path.read_text()))
    path.write_text(json.dumps(fields))


def edit_tensors(folder, change):
    change(tensors := {name: x.clone() for name, x in tensors_of(folder).items()})
    save_file(tensors, folder / "model.safetensors")


def test_the_command_writes_a_whole_checkpoint(bundle, tmp_path, capsys):
    result = in_process(capsys, "accel", "export", bundle, "-o", out := tmp_path / "out")
    assert result.code == 0, result.err
    assert "14 in W4A16" in result.out
    assert "no licence file" in result.out
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert (out / name).read_bytes() == (bundle / name).read_bytes()
    assert not (out / "accel.json").exists()
    assert config_of(out)["tie_word_embeddings"]
    in_process(capsys, "accel", "export", bundle, "-o", out).assert_one_line("already holds")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "rrq", "max_weight_bits": 4}, "round them twice.*weights='int4'"),
        ({"weights": None, "calibration_tokens": None, "head": "int4"}, "no packed layers"),
        ({"weights": None, "calibration_tokens": None, "kv": "kv4-rl"}, "no packed layers"),
    ],
)
def test_other_formats_are_refused(tmp_path, options, message):
    with pytest.raises(AccelError, match=message):
        accel.export(pack(llama(), tmp_path, **options), tmp_path / "out")
    with pytest.raises(AccelError, match="no packed layers"):
        accel.export(tmp_path / "source", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_rotated_weights_are_refused(tmp_path):
    bundle = pack(llama(), tmp_path, weight_rotation="hadamard", calibration_tokens=512)
    with pytest.raises(AccelError, match="weight_rotation='none'"):
        accel.export(bundle, tmp_path / "out")


def test_a_processors_files_reach_the_export(tmp_path):
    source = tiny.save(llama(), tmp_path / "source")
    (source / "preprocessor_config.json").write_text(text := '{"do_resize": true}')
    out = accel.export(pack(llama(), tmp_path), tmp_path / "out")
    assert (out / "preprocessor_config.json").read_text() == text


def test_dropped_parts_are_announced(tmp_path):
    [note] = models.export(pack(llama(), tmp_path, kv="kv4-rl"), tmp_path / "out")
    assert "drops the settings for the KV cache" in note


def test_a_tied_table_replaces_the_packed_head(tmp_path):
    bundle = pack(llama(), tmp_path, head="int4")
    [note] = models.export(bundle, out := tmp_path / "out")
    assert "the packed head is left out" in note
    assert any(name.startswith("lm_head") for name in tensors_of(bundle))
    assert not any(name.startswith("lm_head") for name in tensors_of(out))
    assert config_of(out)["tie_word_embeddings"]


def test_a_scale_that_cannot_be_kept_is_announced(tmp_path):
    model = tiny.model(**models.ALIGNED)
    with torch.no_grad():
        model.model.layers[0].self_attn.k_proj.weight[:] /= 2**14
    [note] = models.export(pack(model, tmp_path, weights="nvfp4"), tmp_path / "out")
    assert re.search(r"scales were rounded, in \d+ groups", note)


def test_only_an_export_is_overwritten_and_only_its_files(bundle, tmp_path, monkeypatch):
    for place, message in ((bundle, "is not an export"), (bundle / "inner", "is inside")):
        with pytest.raises(AccelError, match=message):
            accel.export(bundle, place, overwrite=True)
    with monkeypatch.context() as patch:
        patch.setattr(shards, "SHARD_BYTES", 100_000)
        out = accel.export(bundle, tmp_path / "out")
    assert len(list(out.glob("*.safetensors"))) > 1
    with pytest.raises(AccelError, match="is not a bundle"):
        accel.compress(bundle.parent, out, overwrite=True)
    (out / "notes.txt").write_text("mine")
    with pytest.raises(AccelError, match=r"would delete notes\.txt"):
        accel.export(bundle, out, overwrite=True)
    (out / "notes.txt").unlink()
    accel.export(bundle, out, overwrite=True)
    assert [path.name for path in out.glob("model*")] == ["model.safetensors"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.pop(f"{DOWN}.weight_scales"), "lacks the tensor .*weight_scales"),
        (lambda x: x.pop("model.norm.weight"), r"lacks the tensor model\.norm"),
        (lambda x: x.update({f"{DOWN}.weight": x[f"{DOWN}.weight"][1:]}), "has shape"),
        (lambda x: x.update({f"{DOWN}.weight": x[f"{DOWN}.weight"].char()}), "not torch.uint8"),
        (lambda x: x["model.norm.weight"].fill_(torch.inf), "not finite"),
    ],
)
def test_a_damaged_bundle_leaves_the_earlier_export(bundle, tmp_path, change, message):
    out = accel.export(bundle, tmp_path / "out")
    edit_tensors(bundle, change)
    before = contents(tmp_path)
    with pytest.raises(AccelError, match=message):
        accel.export(bundle, out, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("command", ["compress", "export"])
@pytest.mark.parametrize("missing_bytes", [1, 100_000])
def test_a_disk_that_fills_leaves_what_was_there(int4, bundle, tmp_path, command, missing_bytes):
    """A limit on a file's size makes real writes fail: the shard's last, or the scratch file's."""
    source, out, options = int4.with_name("source"), bundle, models.PLAIN
    if command == "export":
        source, out, options = bundle, accel.export(bundle, tmp_path / "out"), {}
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    room = (out / "model.safetensors").stat().st_size - missing_bytes
    with pytest.raises(AccelError, match=f"cannot write {out}: File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            getattr(accel, command)(source, out, overwrite=True, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


def test_no_path_reaches_an_export(bundle, tmp_path):
    place = "/home/secret/model"
    edit_json(bundle / "config.json", lambda x: x.update(_name_or_path=place))
    paths = {"name_or_path": place, "special_tokens_map_file": f"{place}/map.json"}
    edit_json(bundle / "tokenizer_config.json", lambda x: x.update(paths))
    for path, content in contents(accel.export(bundle, tmp_path / "out")).items():
        assert b"secret" not in content, path
        assert str(tmp_path.parent).encode() not in content, path
