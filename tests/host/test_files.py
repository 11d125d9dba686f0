"""Writing never loses a file, and leaves nothing open or behind."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import accel
from accel.compression.stages.kv import KVPart
from accel.io import staging
from accel.io.bundle import Bundle
from tests.host.test_bundles import edit_manifest

# Runs `compress`, and is killed at the nth call of a function.
KILLED = """
import os, signal, sys, accel
model, output, function, calls = sys.argv[1:]
original, left = getattr(os, function), iter(range(int(calls) - 1))
def dying(*arguments, **keywords):
    if next(left, None) is None:
        os.kill(os.getpid(), signal.SIGKILL)
    return original(*arguments, **keywords)
setattr(os, function, dying)
accel.compress(model, output, head="int4", kv="kv4-rl", overwrite=True)
"""


def kill_compress(*arguments):
    done = subprocess.run([sys.executable, "-c", KILLED, *map(str, arguments)], capture_output=True)
    assert done.returncode == -signal.SIGKILL, done.stderr


def open_to_others(folder):
    return [path for path in (folder, *folder.rglob("*")) if path.stat().st_mode & 0o077]


@pytest.mark.slow
def test_the_next_run_clears_what_a_killed_one_left(llama, tmp_path):
    kill_compress(llama, tmp_path / "killed", "fsync", 1)
    assert list(tmp_path.glob(".*/new/model.safetensors"))
    accel.compress(llama, tmp_path / "next", kv="kv4-rl")
    assert [path.name for path in tmp_path.iterdir()] == ["next"]


@pytest.mark.slow
def test_a_kill_among_the_last_renames_is_made_good_by_the_next_run(llama, tmp_path):
    bundle = accel.compress(llama, tmp_path / "b", head="int4")
    kill_compress(llama, bundle, "replace", 3)
    with pytest.raises(accel.AccelError, match="already holds a bundle"):
        accel.compress(llama, bundle, kv="kv4-rl")
    assert KVPart.of(Bundle.open(bundle)).settings.kv == "kv4-rl"
    assert not list(tmp_path.rglob(".*"))
    accel.load(bundle)


@pytest.mark.slow
def test_what_the_user_saves_after_such_a_kill_stays(llama, tmp_path):
    bundle = accel.compress(llama, tmp_path / "b", head="int4")
    kill_compress(llama, bundle, "replace", 1)
    (bundle / "chat_template.jinja").write_text("mine")
    staging.clear_leftovers(bundle)
    assert (bundle / "chat_template.jinja").read_text() == "mine"


def test_ctrl_c_among_the_last_renames_waits_for_them(llama, tmp_path, monkeypatch):
    bundle, replace, calls = accel.compress(llama, tmp_path / "b", head="int4"), os.replace, []

    def interrupted(*paths):
        calls.append(paths)
        if len(calls) == 3:
            raise KeyboardInterrupt
        replace(*paths)

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        accel.compress(llama, bundle, kv="kv4-rl", overwrite=True)
    assert KVPart.of(Bundle.open(bundle)).settings.kv == "kv4-rl"


def test_a_name_like_a_bundles_makes_no_bundle(llama, tmp_path):
    (tmp_path / "kv.safetensors").write_text("mine")
    with pytest.raises(accel.AccelError, match="is not a bundle"):
        accel.compress(llama, tmp_path, kv="kv4-rl", overwrite=True)


def test_a_running_write_is_left_alone(tmp_path):
    with staging.staged_folder(tmp_path / "slow") as stage:
        (stage / "file").write_text("mine")
        staging.write_file(tmp_path / "quick", b"")
    assert (tmp_path / "slow/file").read_text() == "mine"


@pytest.mark.parametrize("existed", [False, True])
def test_a_file_that_appears_meanwhile_stays(llama, tmp_path, existed):
    output = tmp_path / "b"
    if existed:
        accel.compress(llama, output, kv="kv4-rl")

    def save_notes(*progress):
        output.mkdir(exist_ok=True)
        (output / "notes.txt").write_text("mine")

    accel.compress(llama, output, head="int4", overwrite=True, progress=save_notes)
    assert (output / "notes.txt").read_text() == "mine"
    assert Bundle.open(output).has_weights


def test_with_a_file_in_the_way_both_it_and_the_result_are_kept(tmp_path):
    with (
        pytest.raises(accel.AccelError, match=r"config\.json is in the way") as refusal,
        staging.staged_folder(tmp_path) as stage,
    ):
        (stage / "config.json").write_text("ours")
        (tmp_path / "config.json").write_text("mine")
    assert (tmp_path / "config.json").read_text() == "mine"
    assert Path(str(refusal.value).split(" is in ")[-1], "config.json").read_text() == "ours"


@pytest.mark.parametrize("lists_files", [True, False])
def test_only_the_files_of_the_old_bundle_are_replaced(llama, tmp_path, lists_files):
    bundle = accel.compress(llama, tmp_path / "b", head="int4")
    edit_manifest(bundle, lambda manifest: lists_files or manifest.pop("files"))
    (bundle / "model-backup.safetensors").write_text("mine")
    with pytest.raises(accel.AccelError, match="would delete model-backup"):
        accel.compress(llama, bundle, kv="kv4-rl", overwrite=True)
    (bundle / "model-backup.safetensors").unlink()
    accel.compress(llama, bundle, kv="kv4-rl", overwrite=True)
    assert not {"config.json", "model.safetensors"} & staging.names_in(bundle)


def test_what_is_fitted_to_a_users_text_is_private_and_so_are_its_copies(llama, tmp_path):
    (data := tmp_path / "notes.txt").write_text(Path(staging.__file__).read_text())
    (own := tmp_path / "own").mkdir(0o755)
    accel.compress(llama, own, kv="int4", evict="kvzap-linear", train_tokens=2048, data=data)
    copy = accel.compress(llama, tmp_path / "copy", evict=own)
    assert open_to_others(own) == open_to_others(copy) == []
    accel.load(own).save_pretrained(saved := tmp_path / "saved")
    assert all(
        staging.is_private_file(saved / name) for name in ("kv.safetensors", "evict.safetensors")
    )

    plain = accel.compress(llama, tmp_path / "plain", head="int4")
    assert {path.stat().st_mode for path in plain.iterdir()} == {data.stat().st_mode}


def test_a_single_file_keeps_its_link_and_its_privacy(tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link").symlink_to(real)
    staging.write_file(link, b"new")
    assert link.is_symlink() and real.read_bytes() == b"new" and staging.is_private_file(real)
