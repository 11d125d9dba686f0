"""Exports in stock transformers, in stock SGLang's choice of kernels, and back in accel."""

import functools
import json
import re
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import accel
from accel.io.checkpoint import Checkpoint
from accel.io.compressed_weights import converted, scheme_of
from tests import tiny, zoo
from tests.commands.running import in_subprocess
from tests.exporting import models
from tests.exporting.models import config_of, llama, mixed, moe, pack, tensors_of
from tests.serving import servers

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*ruins this model")]
pytest.importorskip("compressed_tensors", reason="compressed-tensors is not installed")
HERE = Path(__file__).parent
IDS = torch.randint(tiny.PAD, (1, 24), generator=torch.Generator().manual_seed(0))
EXACT = 2e-4


class Case(NamedTuple):
    """`schemes` counts the layers' matrices, and `notes` has a pattern for each warning."""

    make: object
    schemes: dict
    notes: tuple = ()
    engine: str | None = None
    is_tied: bool = False


def of(make, **options):
    return lambda folder: pack(make(), folder, **options)


W4, W8, FP4 = "W4A16", "W8A16", "NVFP4A16"
ODD = functools.partial(llama, hidden_size=192, intermediate_size=128, head_dim=48)
UNTIED = functools.partial(llama, tie_word_embeddings=False)
CASES = {
    "tied": Case(of(llama), {W4: 14}, is_tied=True),
    "untied": Case(of(UNTIED, head="int4"), {W4: 14}),
    "calibrated": Case(of(UNTIED, calibration_tokens=512, head="archead"), {W4: 13, W8: 1}),
    "biased": Case(
        of(lambda: UNTIED(mlp_bias=True, attention_bias=True), weights="int3"), {W4: 14}
    ),
    "bfloat16": Case(of(lambda: llama().bfloat16()), {W4: 14}, is_tied=True),
    "int6": Case(of(UNTIED, weights="int6"), {W8: 14}),
    "nvfp4": Case(of(models.with_uneven_siblings, weights="nvfp4"), {FP4: 14}, is_tied=True),
    "mixed": Case(
        lambda folder: mixed(UNTIED(), folder, "0.self_attn.v_proj", "1.mlp.down_proj"),
        {W4: 10, W8: 4},
        ("q_proj and 1 more matrices are widened",),
    ),
    "no_marlin": Case(
        of(ODD), {W4: 12, "float32": 2}, ("o_proj .* same values.*Marlin",), None, True
    ),
    "no_marlin_needed": Case(of(ODD), {W4: 14}, engine="transformers", is_tied=True),
    "no_groups": Case(
        of(lambda: UNTIED(intermediate_size=100)), {W4: 12, "float32": 2}, ("down_proj .* groups",)
    ),
    "gpt2": Case(of(lambda: tiny.model("gpt2").float()), {"float32": 8}, ("Conv1D",), None, True),
    "qwen3_moe": Case(of(lambda: tiny.model("qwen3_moe", **models.EXPERTS).float()), {W4: 12}),
    "mixtral": Case(of(lambda: moe("mixtral", num_local_experts=12)), {W4: 24}),
    "mixed_moe": Case(
        lambda folder: mixed(
            moe("deepseek_v3"), folder, "1.mlp.shared_experts.down_proj", "q_a_proj"
        ),
        {W4: 29, W8: 9},
        ("widened",),
        "transformers",
    ),
    "odd_experts": Case(
        of(lambda: moe("mixtral", intermediate_size=48)),
        {W4: 16, "float32": 8},
        ("experts.* groups", "only transformers"),
    ),
    "nvfp4_moe": Case(
        of(lambda: moe("mixtral").bfloat16(), weights="nvfp4"),
        {FP4: 16, "bfloat16": 8},
        ("global scale",),
        "transformers",
    ),
    "gpt_oss": Case(of(lambda: moe("gpt_oss")), {W4: 16, "float32": 8}, ("dense stacks",)),
    "llama4": Case(of(lambda: moe("llama4_text")), {W4: 36}),
    "vision": Case(
        of(lambda: zoo.model("gemma3").float()),
        {W4: 24, "float32": 4},
        ("groups",),
        "transformers",
        True,
    ),
}


class Made(NamedTuple):
    bundle: Path
    export: Path
    notes: list


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @functools.cache
    def make(name):
        folder, case = tmp_path_factory.mktemp(name), CASES[name]
        bundle, export = case.make(folder), folder / "export"
        return Made(bundle, export, models.export(bundle, export, engine=case.engine))

    return make


@pytest.fixture(scope="module")
def stock(made, tmp_path_factory):
    torch.save(IDS, ids := tmp_path_factory.mktemp("ids") / "ids.pt")
    folders = {name: made(name).export for name in CASES}
    done = in_subprocess(sys.executable, "-I", HERE / "in_transformers.py", ids, *folders.values())
    assert done.code == 0, done.err[-4000:]
    return {name: torch.load(folder.with_suffix(".pt")) for name, folder in folders.items()}


@functools.cache
def expected(bundle):
    """The packed model's logits. In bfloat16, the 8-bit tables are rounded as an export's are."""
    model = accel.load(bundle, activation_bits=16, dtype="float32", device="cpu")
    if config_of(bundle)["dtype"] == "bfloat16":
        state, model = model.state_dict(), tiny.plain(bundle.with_name("source"))
        tables = ("model.embed_tokens.weight", "lm_head.weight")
        model.load_state_dict(state | {name: state[name].bfloat16() for name in tables})
    return model(IDS).logits


@pytest.mark.parametrize("name", CASES)
def test_stock_transformers_gives_the_packed_models_logits(made, stock, name):
    (bundle, export, notes), case = made(name), CASES[name]
    assert not stock[name]["problems"]
    assert tiny.error(stock[name]["logits"], expected(bundle)) < EXACT
    assert json.loads((export / "accel-export.json").read_text())["layers"] == case.schemes
    assert stock[name]["is_tied"] == case.is_tied
    assert any("lm_head" in key for key in tensors_of(export)) != case.is_tied
    assert len(notes) == len(case.notes), notes
    assert all(map(re.search, case.notes, notes)), notes


@pytest.mark.parametrize("name", ["tied", "nvfp4", "mixed", "gpt2", "mixtral"])
def test_accel_reads_an_export(made, name):
    bundle, export, _ = made(name)
    logits = accel.load(export, dtype="float32", device="cpu")(IDS).logits
    assert tiny.error(logits, expected(bundle)) < EXACT


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_nvfp4_runs_in_stock_transformers_whatever_the_models_dtype(tmp_path, dtype):
    bundle = pack(llama().to(dtype), tmp_path, weights="nvfp4")
    [note] = models.export(bundle, export := tmp_path / "export")
    torch.save(IDS, ids := tmp_path / "ids.pt")
    in_subprocess(sys.executable, "-I", HERE / "in_transformers.py", ids, export)
    found = torch.load(export.with_suffix(".pt"))
    assert "runs in bfloat16" in note and not found["problems"]
    # Its layers and tables are rounded to bfloat16.
    assert tiny.error(found["logits"], expected(bundle)) < 0.02


def test_negative_scales_are_kept(made):
    scales = tensors_of(made("tied").export)["model.layers.0.mlp.down_proj.weight_scale"]
    assert scales.min() < 0 < scales.max()


def test_a_dense_table_is_what_its_8_bit_integers_would_decompress_to(made):
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationScheme

    bundle, export, _ = made("bfloat16")
    entry, stored = Checkpoint.find(bundle).packing.modules["lm_head"], tensors_of(bundle)
    scheme, codes = scheme_of(entry), (stored["lm_head.weight"], stored["lm_head.weight_scales"])
    assert str(scheme) == W8
    found = PackedQuantizationCompressor.decompress(
        converted(entry, *codes, torch.bfloat16, scheme),
        QuantizationScheme(targets=["Linear"], **scheme.as_config()),
    )
    assert torch.equal(found["weight"], tensors_of(export)["model.embed_tokens.weight"])


def test_fused_nvfp4_layers_share_one_global_scale(made):
    bundle, export, _ = made("nvfp4")
    names = [f"model.layers.0.self_attn.{part}_proj" for part in "qkv"]
    entries = config_of(bundle)["quantization_config"]["modules"]
    assert len({entries[name]["unit"] for name in names}) > 1
    assert len({float(tensors_of(export)[f"{x}.weight_global_scale"]) for x in names}) == 1


def test_experts_have_the_names_of_their_familys_checkpoints(made):
    bundle, export, _ = made("mixtral")
    modules = [
        {key.rpartition(".")[0] for key in tensors_of(x)}
        for x in (export, bundle.with_name("source"))
    ]
    assert modules[0] == modules[1]
    assert "model.layers.3.block_sparse_moe.experts.11.w3.weight_packed" in tensors_of(export)


def test_nvfp4_experts_are_for_servers_alone(made, tmp_path):
    bundle, export = made("nvfp4_moe").bundle, tmp_path / "export"
    with pytest.raises(accel.AccelError, match=r"global scale.* choose one with engine"):
        accel.export(bundle, export)
    assert not models.export(bundle, export, engine="vllm")
    from compressed_tensors.compressors import NVFP4PackedCompressor
    from compressed_tensors.quantization import QuantizationScheme

    scheme = QuantizationScheme(
        **config_of(export)["quantization_config"]["config_groups"]["group_0"]
    )
    prefix = "model.layers.2.block_sparse_moe.experts.1.w3."
    own = {k.removeprefix(prefix): x for k, x in tensors_of(export).items() if k.startswith(prefix)}
    stack = accel.load(bundle, device="cpu").state_dict()["model.layers.2.mlp.experts.gate_up_proj"]
    assert torch.equal(NVFP4PackedCompressor.decompress(own, scheme)["weight"], stack[1, 128:])
    with pytest.raises(accel.AccelError, match="global scale"):
        accel.load(export, device="cpu")


@servers.needs_sglang
def test_stock_sglang_picks_its_marlin_schemes_and_takes_the_tensors(made, tmp_path):
    attention, mlp = "model.layers.0.self_attn", "model.layers.1.mlp"
    qkv, gate_up, down = f"{attention}.qkv_proj", f"{mlp}.gate_up_proj", f"{mlp}.down_proj"
    wanted = {
        "tied": {qkv: "WNA16 4", gate_up: "WNA16 4", down: "WNA16 4", "lm_head": None},
        "nvfp4": {qkv: "W4A16Fp4 4", down: "W4A16Fp4 4"},
        "mixed": {
            qkv: "WNA16 8",
            qkv.replace("0", "1"): "WNA16 4",
            gate_up: "WNA16 4",
            down: "WNA16 8",
        },
        "no_marlin": {qkv: "WNA16 4", f"{attention}.o_proj": None},
        "qwen3_moe": {f"{mlp}.experts": "WNA16MoE 4", f"{mlp}.gate": None},
        "mixed_moe": {
            f"{mlp}.experts": "WNA16MoE 4",
            f"{mlp}.shared_experts.down_proj": "WNA16 8",
            f"{attention}.fused_qkv_a_proj_with_mqa": "WNA16 8",
        },
        "gpt_oss": {f"{mlp}.experts": None, f"{mlp}.router": None},
    }
    cases = {str(made(name).export): layers for name, layers in wanted.items()}
    script = (HERE / "in_sglang.py", json.dumps(cases), tmp_path / "found.json")
    done = in_subprocess(servers.BIN / "python", "-I", *script, env=servers.environment())
    assert done.code == 0, done.err[-4000:]
    assert json.loads((tmp_path / "found.json").read_text()) == cases
