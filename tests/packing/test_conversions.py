"""Checkpoints whose tensors transformers renames or joins are read one tensor at a time."""

import json
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from accel import AccelError
from accel.compression.weights.dense_checkpoint import DenseCheckpoint
from accel.io import shards
from accel.io.checkpoint import Checkpoint
from accel.io.conversions import KEPT_CONVERSIONS, ConvertedTensors
from accel.probe.configs import auto_class
from tests import tiny, zoo

MORE = ("deepseek_v3", "nemotron_h", "granitemoehybrid", "qwen3_5_moe", "gemma3", "gpt_neox")
EXPERT = "model.layers.1.block_sparse_moe.experts.3.w2.weight"


def mixtral(folder, **changes):
    """With more than ten experts, the names' order is not the numbers'."""
    return tiny.save(zoo.model("mixtral", num_local_experts=12, **changes), folder)


def edit(folder, change):
    change(tensors := load_file(folder / "model.safetensors"))
    save_file({k: x.clone() for k, x in tensors.items()}, folder / "model.safetensors")


def assert_same_as_loaded(folder, **keywords):
    checkpoint = Checkpoint.find(folder)
    source = DenseCheckpoint(checkpoint, packs_layers=True)
    loaded = auto_class(checkpoint.config).from_pretrained(folder, **keywords)
    state, found = loaded.state_dict(), dict(source.others([]))
    assert found.keys() == state.keys()
    for name, tensor in state.items():
        assert torch.equal(found[name], tensor), name
    for name in (*source.linears, source.head, source.embedding):
        assert source.shape(name) == source.matrix(name).shape
    config = source.config()
    assert config["architectures"] == [type(loaded).__name__]
    assert config["dtype"] == "bfloat16"
    assert str(folder) not in json.dumps(config)
    return source


@pytest.mark.parametrize("is_tied", [False, True])
def test_joined_experts_are_those_that_transformers_loads(tmp_path, is_tied):
    assert assert_same_as_loaded(mixtral(tmp_path, tie_word_embeddings=is_tied)).is_tied == is_tied


@pytest.mark.slow
@pytest.mark.parametrize("kind", MORE)
def test_so_are_other_families_tensors(tmp_path, kind):
    assert_same_as_loaded(tiny.save(zoo.model(kind), tmp_path, max_shard_size="100KB"))


def test_so_are_experts_in_mxfp4(tmp_path):
    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            groups = (experts, outputs, inputs // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16)).byte()
            tensors[f"{name}_scales"] = torch.randint(119, 123, groups).byte()

    model = zoo.model("gpt_oss", intermediate_size=64)
    model.config.quantization_config = {"quant_method": "mxfp4"}
    edit(tiny.save(model, tmp_path), quantize)
    dense = transformers.Mxfp4Config(dequantize=True)
    source = assert_same_as_loaded(tmp_path, quantization_config=dense)
    assert "quantization_config" not in source.config()


def test_a_stack_is_joined_only_when_it_is_read_and_few_are_kept(tmp_path, monkeypatch):
    checkpoint, joined, convert = Checkpoint.find(mixtral(tmp_path)), [], ConvertedTensors._convert

    def watched(self, first, tensors):
        made = convert(self, first, tensors)
        joined.extend(weakref.ref(x) for x in made.values() if not x.is_meta)
        return made

    monkeypatch.setattr(ConvertedTensors, "_convert", watched)
    source = DenseCheckpoint(checkpoint, packs_layers=True)
    stacks = [name for name in source.linears if ".experts." in name]
    assert all(map(source.shape, stacks))
    assert not joined
    for name in stacks:
        assert torch.equal(source.matrix(name), source.matrix(name))
    assert len(joined) == len(stacks) == 8
    assert sum(alive() is not None for alive in joined) == KEPT_CONVERSIONS


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.pop(EXPERT), r"1\.mlp\.experts\.down_proj .* has shape \(11, "),
        (lambda x: x.update({EXPERT: x[EXPERT][1:]}), r"1\.mlp\.experts\.down_proj .* do not fit"),
        (lambda x: x.pop("model.norm.weight"), r"lacks the tensor model\.norm\.weight"),
        (lambda x: x.pop("lm_head.weight"), r"lacks the tensor lm_head\.weight"),
        (lambda x: x[EXPERT][0].fill_(torch.nan), r"experts\.3\.w2\.weight .* is not finite"),
    ],
)
def test_damage_shows_before_any_work(tmp_path, change, message):
    edit(mixtral(tmp_path), change)
    with pytest.raises(AccelError, match=message):
        DenseCheckpoint(Checkpoint.find(tmp_path), packs_layers=True)


@pytest.mark.parametrize("shard_bytes", [64, 1 << 20])
def test_the_writer_keeps_no_tensor_and_the_library_reads_its_files(
    tmp_path, monkeypatch, shard_bytes
):
    monkeypatch.setattr(shards, "SHARD_BYTES", shard_bytes)
    monkeypatch.setattr(shards, "COPIED_BYTES", 7)
    kinds = (torch.bool, torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.int64, torch.float)
    grid = 9 * torch.rand(5, 3)
    views = (grid, grid.T, grid[1:], grid[:0], grid[2, 1], grid[2:3, 1])
    wanted = {f"{kind} é{n}": x.to(kind) for kind in kinds for n, x in enumerate(views)}

    def tensors():
        for name, tensor in wanted.items():
            alive = weakref.ref(given := tensor.view_as(tensor))
            yield name, given
            del given
            assert alive() is None

    shards.write(tmp_path, tensors())
    files = Checkpoint("", tmp_path).weight_files()
    assert (len(files) > 1) == (shard_bytes == 64)
    assert len(list(tmp_path.iterdir())) == len(files) + (len(files) > 1)
    found = {name: x for path in files for name, x in load_file(path).items()}
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)
