"""Calibration of whole models: its text, its gain, and what it leaves after a failure."""

import errno
import json
import multiprocessing
import os
import random
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

import accel
from accel import AccelError, AccelWarning
from accel.compression.weights.dataflow import dataflow_of
from accel.compression.weights.dense_checkpoint import DenseCheckpoint
from accel.compression.weights.recipe import Recipe
from accel.compression.weights.workspace import Workspace
from accel.io.checkpoint import Checkpoint
from tests import tiny, zoo
from tests.packing import stored

pytestmark = pytest.mark.filterwarnings("ignore:.* ruins this model")


def prose(seed, words):
    """Few letters, so that a random model's inputs are correlated."""
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("etaoinsh", k=4)) for _ in range(words))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    (path := tmp_path_factory.mktemp("data") / "text.txt").write_text(prose(0, 2500))
    return path


def unseen_kl(source, folder, text=None):
    ids = torch.tensor([tiny.tokenizer()(text or prose(9999, 80)).input_ids])
    return tiny.kl(accel.load(folder, device="cpu")(ids).logits, tiny.plain(source)(ids).logits)


def stored_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"weights": "int4"}),
        ("llama", {"weights": "nvfp4"}),
        ("llama", {"weights": "rrq", "max_weight_bits": 4}),
        ("qwen3_moe", {"weights": "int4"}),
        ("gpt2", {"weights": "int3"}),
    ],
    ids=str,
)
def test_calibration_beats_plain_rounding_on_unseen_text(checkpoint, packed, data, name, options):
    plain, calibrated = (
        unseen_kl(checkpoint(name), packed(name, **options, **text))
        for text in ({"calibration_tokens": 0}, {"data": data})
    )
    assert calibrated < 0.6 * plain


def test_the_stored_kl_is_what_a_loaded_model_loses(llama, tmp_path, data, monkeypatch):
    saved, save = {}, Workspace.save
    monkeypatch.setattr(Workspace, "save", lambda *given: (saved.update(given[2]), save(*given)))
    folder = accel.compress(llama, tmp_path / "out", weights="int4", data=data, device="cpu")
    ids, config = saved["held_out"], stored_config(folder)
    assert not {*map(tuple, ids.view(-1, 64).tolist())} & {
        *map(tuple, saved["text"].view(-1, 64).tolist())
    }
    wide, narrow = (
        accel.load(folder, activation_bits=n, device="cpu")(ids).logits for n in (16, 8)
    )
    assert config["kl"]["all"] == pytest.approx(
        tiny.kl(wide, tiny.plain(llama)(ids).logits), rel=0.02
    )
    assert config["activation_kl"]["all"] == pytest.approx(tiny.kl(narrow, wide), rel=0.25)


def test_no_calibration_text_is_held_out_when_prompts_are_cut(llama, tmp_path, monkeypatch):
    saved, save = {}, Workspace.save
    monkeypatch.setattr(Workspace, "save", lambda *given: (saved.update(given[2]), save(*given)))
    records = (json.dumps({"prompt": prose(seed, 240)}) for seed in range(12))
    (data := tmp_path / "prompts.jsonl").write_text("\n".join(records))
    accel.compress(llama, tmp_path / "out", weights="int4", data=data, calibration_tokens=4096)
    text, held_out = (bytes((saved[x] % 256).flatten().tolist()) for x in ("text", "held_out"))
    assert not any(held_out[at : at + 64] in text for at in range(0, len(held_out), 64))


@pytest.mark.parametrize(("added", "bits"), [(0.099, 8), (0.101, 16)])
def test_activations_get_8_bits_if_they_add_under_a_tenth(packed, tmp_path, added, bits):
    folder, ids = shutil.copytree(packed(weights="int4"), tmp_path / "copy"), tiny.ids(1, 9)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= {"kl": {"all": 0.1}, "activation_kl": {"all": 0.1 * added}}
    (folder / "config.json").write_text(json.dumps(config))
    logits = {
        n: accel.load(folder, activation_bits=n, device="cpu")(ids).logits for n in (None, 8, 16)
    }
    assert [n for n in (8, 16) if torch.equal(logits[n], logits[None])] == [bits]


@pytest.mark.parametrize("text", ["Too short.", "the same line\n" * 3000], ids=["thin", "repeated"])
def test_poor_text_is_filled_up_with_the_models_own(llama, packed, tmp_path, text):
    (tmp_path / "text.txt").write_text(text)
    with pytest.warns(AccelWarning, match="the model's own text is added"):
        folder = accel.compress(llama, tmp_path / "out", weights="int4", data=tmp_path / "text.txt")
    other = "".join(map(chr, random.Random(0).choices(range(32, 127), k=500)))
    plain = packed(weights="int4", calibration_tokens=0)
    assert unseen_kl(llama, folder, other) < 0.8 * unseen_kl(llama, plain, other)


def test_dead_channels_and_unused_experts_are_packed_like_any_other(tmp_path, data):
    model = tiny.model("qwen3_moe", num_experts=16, num_experts_per_tok=1).requires_grad_(False)
    for layer in model.model.layers:
        layer.input_layernorm.weight[:40] = 0
        layer.mlp.gate.weight.zero_()
    source = tiny.save(model, tmp_path / "source")
    found = stored.matrices(accel.compress(source, tmp_path / "out", weights="int4", data=data))
    experts, q = model.model.layers[1].mlp.experts.down_proj, model.model.layers[1].self_attn.q_proj
    assert tiny.error(found["model.layers.1.self_attn.q_proj"][:, :40], q.weight[:, :40]) < 0.12
    pairs = zip(
        found["model.layers.1.mlp.experts.down_proj"].view_as(experts), experts, strict=True
    )
    assert max(tiny.error(*pair) for pair in pairs) < 0.2


@pytest.fixture(scope="module")
def lopsided(tmp_path_factory):
    """The second layer's attention writes much, and the first one's MLP next to nothing."""
    model = tiny.model(hidden_size=128, intermediate_size=256, num_hidden_layers=4)
    with torch.no_grad():
        model.model.layers[1].self_attn.o_proj.weight *= 10
        model.model.layers[0].mlp.down_proj.weight /= 100
    return tiny.save(model, tmp_path_factory.mktemp("lopsided"))


def layer_formats(folder):
    """Each matrix's bits by its short name, and the mean of all that is stored for them."""
    entries = {k: x for k, x in stored_config(folder)["modules"].items() if "layers" in k}
    tensors = load_file(folder / "model.safetensors")
    held = {(k.rpartition(".")[2], x.numpy().tobytes()) for k, x in tensors.items() if "_proj" in k}
    weights = sum(x["outputs"] * x["inputs"] for x in entries.values())
    bits = {"".join(k.split(".")[2::2]): x["bits"] for k, x in entries.items()}
    return bits, 8 * sum(len(content) for _, content in held) / weights


def test_spare_bits_go_where_they_count(lopsided, tmp_path, data):
    mixed, even = (
        accel.compress(lopsided, tmp_path / str(n), weights="int4", data=data, layer_bits=n)
        for n in (None, 4.25)
    )
    bits, mean = layer_formats(mixed)
    assert 4.45 < mean <= 4.5 and layer_formats(even)[1] == 4.25
    assert [bits[name] for name in ("1o_proj", "0up_proj", "0down_proj")] == [6, 4, 4]
    assert unseen_kl(lopsided, mixed) < 0.7 * unseen_kl(lopsided, even)
    assert str(Checkpoint.find(mixed).packing) == "int4"


def test_a_rotation_counts_and_the_least_sensitive_pay_for_it(lopsided, tmp_path, data):
    options = {"weights": "int4", "weight_rotation": "hadamard", "data": data}
    with pytest.raises(AccelError, match=r"layer_bits=3.25 is too few.*at least 3\.\d+"):
        accel.compress(lopsided, tmp_path / "out", layer_bits=3.25, **options)
    with pytest.raises(AccelError, match=r"layer_bits=9 is too many.*at most 6\.\d+"):
        accel.compress(lopsided, tmp_path / "out", layer_bits=9, **options)
    bits, mean = layer_formats(
        accel.compress(lopsided, tmp_path / "out", layer_bits=4.25, **options)
    )
    assert 4.2 < mean <= 4.25
    assert (bits["0down_proj"], bits["0up_proj"]) == (3, 3)


def test_max_weight_bits_leaves_the_other_planes_out(llama, packed):
    folder, ids = packed(weights="rrq", max_weight_bits=6), tiny.ids(1, 20)
    names = load_file(folder / "model.safetensors")
    assert [name for name in names if "residual3" in name] == ["lm_head.weight_residual3"]
    for bits in (None, 4):
        actual = accel.load(folder, weight_bits=bits, activation_bits=16, device="cpu")(ids).logits
        assert tiny.error(actual, stored.expanded(llama, folder, bits or 6)(ids).logits) < 3e-4
    with pytest.raises(AccelError, match="at most 6"):
        accel.load(folder, weight_bits=8)


def killed_at_the_sixth_matrix(source, output, data):
    add, count = Workspace.add, iter(range(5))

    def counted(*given):
        if next(count, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        add(*given)

    Workspace.add = counted
    accel.compress(source, output, weights="int4", data=data)


def packs_of(monkeypatch):
    """The list of the first names that are packed from now on."""
    names, pack = [], Recipe.pack
    monkeypatch.setattr(Recipe, "pack", lambda *given: (names.append(given[2][0]), pack(*given))[1])
    return names


@pytest.mark.slow
def test_a_killed_run_resumes_and_writes_the_same_file(llama, packed, data, tmp_path, monkeypatch):
    whole, context = (
        packed("llama", weights="int4", data=data),
        multiprocessing.get_context("spawn"),
    )
    run = context.Process(target=killed_at_the_sixth_matrix, args=(llama, tmp_path / "out", data))
    run.start()
    run.join()
    (work,) = tmp_path.iterdir()
    assert (run.exitcode, work.stat().st_mode & 0o077) == (-signal.SIGKILL, 0)
    names = packs_of(monkeypatch)
    folder = accel.compress(llama, tmp_path / "out", weights="int4", data=data)
    assert names[0] == "model.layers.1.self_attn.o_proj"
    assert len({(own / "model.safetensors").read_bytes() for own in (whole, folder)}) == 1
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("synced", [0, 4, 11])
def test_a_full_disk_is_named_and_loses_no_work(llama, packed, data, tmp_path, monkeypatch, synced):
    """The disk fills at the text, at a matrix, and at the checkpoint."""
    whole, room = packed("llama", weights="int4", data=data), iter(range(synced))

    def fsync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(AccelError, match="No space left"):
        patch.setattr(os, "fsync", fsync)
        accel.compress(llama, tmp_path / "out", weights="int4", data=data)
    names = packs_of(monkeypatch)
    folder = accel.compress(llama, tmp_path / "out", weights="int4", data=data)
    assert sum("embed" not in name for name in names) == {0: 9, 4: 6, 11: 0}[synced]
    assert len({(own / "model.safetensors").read_bytes() for own in (whole, folder)}) == 1


def stopped_at_the_end(monkeypatch, source, output, **options):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("accel.compression.weights.scoring.scored", lambda *given: 1 / 0)
        accel.compress(source, output, **options)


@pytest.mark.parametrize("place", ["usual", "mount", "blocked"])
def test_a_stopped_run_leaves_no_text_in_a_checkpoint(llama, data, tmp_path, monkeypatch, place):
    plain = {"weights": "int4", "calibration_tokens": 0, "overwrite": True}
    folder, access = accel.compress(llama, tmp_path / "models/out", **plain), os.access
    before = set(folder.rglob("*"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    if place == "mount":
        monkeypatch.setattr(type(folder), "is_mount", lambda path: path == folder)
    if place == "blocked":
        monkeypatch.setattr(os, "access", lambda x, *rest: x != folder.parent and access(x, *rest))
    stopped_at_the_end(monkeypatch, llama, folder, weights="int4", data=data, overwrite=True)
    [text] = tmp_path.rglob("text.safetensors")
    assert set(folder.rglob("*")) == before
    assert text.is_relative_to(tmp_path / ("cache" if place == "blocked" else "models"))
    accel.compress(llama, folder, **plain)
    assert not list(tmp_path.rglob(".accel-*"))


def test_a_run_resumes_whichever_folders_have_appeared(llama, data, tmp_path, monkeypatch):
    stopped_at_the_end(monkeypatch, llama, out := tmp_path / "runs/a", weights="int4", data=data)
    out.mkdir(parents=True)
    names = packs_of(monkeypatch)
    accel.compress(llama, out, weights="int4", data=data)
    assert not [name for name in names if "layers" in name]


@pytest.mark.parametrize("change", ["weights", "text", "source", "tokenizer"])
def test_work_for_other_inputs_is_not_reused(llama, data, tmp_path, monkeypatch, change):
    source, options = shutil.copytree(llama, tmp_path / "source"), {"weights": "int4", "data": data}
    stopped_at_the_end(monkeypatch, source, tmp_path / "out", **options)
    if change == "tokenizer":
        tiny.tokenizer().save_pretrained(source)
    if change == "source":
        tiny.save(tiny.model(seed=1), source)
    (tmp_path / "other.txt").write_text(prose(1, 1500))
    options |= {"weights": {"weights": "int6"}, "text": {"data": tmp_path / "other.txt"}}.get(
        change, {}
    )
    names = packs_of(monkeypatch)
    accel.compress(source, tmp_path / "out", **options)
    assert names[0] == "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("kind", "writers"), [("llama", {"o_proj", "down_proj"}), ("olmo2", set())]
)
def test_the_wiring_is_measured(tmp_path, kind, writers):
    """OLMo 2 has a norm between a branch and the residual stream, so nothing can be refitted."""
    source = DenseCheckpoint(Checkpoint.find(tiny.save(zoo.model(kind), tmp_path)), True)
    flow = dataflow_of(source.checkpoint.anatomy, set(source.linears))

    def short(names):
        return {name.rpartition(".")[2] for name in names}

    assert short(flow.residuals) == writers
    assert short(flow.feeds_attention) == {"q_proj", "k_proj", "v_proj"}
    assert short(flow.siblings["model.layers.1.mlp.up_proj"]) == {"gate_proj", "up_proj"}
