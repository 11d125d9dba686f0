"""Saving keeps a model's settings. Each way of loading applies them, or says that it does not."""

import shutil
from unittest import mock

import pytest
import torch
import transformers

import accel
from accel.compression.parts import describe
from accel.hf.model import runtime_of
from accel.io.bundle import Bundle
from accel.io.checkpoint import Checkpoint
from tests import tiny
from tests.host.test_bundles import FIXTURES
from tests.host.test_kept_cache import generated
from tests.host.test_scoring import LOSSY


def assert_same(saved, model):
    ids = tiny.ids(1, 340)
    assert runtime_of(saved).identity == runtime_of(model).identity
    assert list(runtime_of(saved).sources) == list(runtime_of(model).sources)
    assert torch.equal(saved(ids).logits, model(ids).logits)


@pytest.mark.parametrize("options", [*LOSSY.values(), {"draft": "lookup"}], ids=[*LOSSY, "drafts"])
def test_options_survive_saving_and_moving(llama, tmp_path, caplog, options):
    model = accel.load(llama, device="cpu", **options)
    model.save_pretrained(tmp_path / "saved")
    moved = (tmp_path / "saved").rename(tmp_path / "moved")
    assert "from_pretrained reads only the weights" in caplog.text
    assert_same(accel.load(moved, device="cpu"), model)
    assert describe(Bundle.open(moved))["settings"]["kv"] == options.get("kv", "exact")
    ids = tiny.ids(1, 20)
    assert torch.equal(tiny.plain(moved)(ids).logits, tiny.plain(llama)(ids).logits)


@pytest.mark.parametrize("name", ["bundle", "evict/kvzap", "evict/kvpop-delayed", "scan"])
def test_a_bundles_transforms_and_scorers_survive_saving_twice(tmp_path, name):
    model = accel.load(FIXTURES / "v1" / name, device="cpu")
    model.save_pretrained(tmp_path / "a")
    accel.load(tmp_path / "a", device="cpu").save_pretrained(tmp_path / "b")
    assert_same(accel.load(tmp_path / "b", device="cpu"), model)


def test_settings_come_with_a_checkpoint_from_the_hub(llama, tmp_path):
    tiny.save(model := accel.load(llama, kv="int4", device="cpu"), tmp_path)
    with (
        mock.patch("accel.io.checkpoint.hf_hub_download", return_value=tmp_path / "config.json"),
        mock.patch("accel.io.hub.snapshot_download", return_value=tmp_path),
    ):
        assert_same(accel.load("somebody/model", device="cpu"), model)


def test_an_upload_has_the_settings(llama, tmp_path):
    model, uploaded = accel.load(llama, kv="int4", device="cpu"), []

    def push(repo_id):
        model.save_pretrained(tmp_path / "upload")
        uploaded.extend((repo_id, *(path.name for path in (tmp_path / "upload").iterdir())))

    with mock.patch.object(model, "push_to_hub", push):
        model.save_pretrained(tmp_path / "name", push_to_hub=True)
    assert {"name", "accel.json"} <= set(uploaded)
    assert str(tmp_path) not in (tmp_path / "upload/accel.json").read_text()


def test_later_saves_leave_no_stale_settings(llama, checkpoint, tmp_path):
    accel.load(llama, kv="int4", device="cpu").save_pretrained(tmp_path)
    tiny.plain(checkpoint("llama", 1)).save_pretrained(tmp_path)
    with pytest.raises(accel.AccelError, match="left from an earlier model, and can be deleted"):
        accel.load(tmp_path)
    accel.load(llama, device="cpu").save_pretrained(tmp_path)
    assert runtime_of(accel.load(tmp_path)).parts.kv.settings.kv == "exact"


def test_a_saved_model_can_be_compressed_and_is_never_taken_for_a_bundle_to_replace(
    llama, tmp_path
):
    saved = tiny.save(accel.load(llama, kv="int4", device="cpu"), tmp_path / "saved")
    with pytest.warns(accel.AccelWarning, match="saved with are not taken over"):
        bundle = accel.compress(saved, tmp_path / "b", kv="kv4-rl")
    assert Bundle.open(bundle).find_base().fingerprint() == Checkpoint.find(llama).fingerprint()
    with pytest.raises(accel.AccelError, match="is not a bundle"):
        accel.compress(llama, saved, kv="kv4-rl", overwrite=True)
    with pytest.raises(accel.AccelError, match="holds a bundle, which saving would replace"):
        accel.load(llama).save_pretrained(bundle)


def test_from_pretrained_says_which_settings_it_leaves_out(llama, tmp_path):
    bundle = accel.compress(llama, tmp_path / "b", head="int4", kv="kv4-rl")
    with pytest.warns(accel.AccelWarning, match="does not apply this bundle's kv settings"):
        model = transformers.AutoModelForCausalLM.from_pretrained(bundle)
    assert generated(model, tiny.ids(1, 5)).shape == (1, 17)
    assert runtime_of(accel.load(bundle)).parts.kv.settings.kv == "kv4-rl"
    shutil.rmtree(bundle)
    transformers.AutoModelForCausalLM.from_pretrained(accel.compress(llama, bundle, head="int4"))
