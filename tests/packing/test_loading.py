"""Packed checkpoints in the transformers host, and in plain transformers."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import accel
from accel import AccelError, AccelWarning
from accel.io.checkpoint import Checkpoint
from tests import tiny
from tests.drafting.scripted import alone
from tests.drafting.test_speculation import encoded, generated
from tests.packing import stored

pytestmark = pytest.mark.filterwarnings("ignore:.* ruins this model")
FIXTURES = Path(__file__).parents[1] / "fixtures/v1"
BOTH = {"head": "archead", "weights": "rrq"}
CASES = [
    ("llama", {"head": "archead"}),
    ("llama", {"head": "archead", "embedding": "packed"}),
    ("llama", {"head": "archead-published"}),
    ("llama", {"weights": "rrq"}),
    ("llama", BOTH),
    ("llama3", {"weights": "rrq", "head": "int4"}),
    ("qwen2", {"weights": "rrq"}),
    ("qwen3_moe", {"head": "int4"}),
    ("gemma3", {"weights": "rrq", "head": "int4", "embedding": "packed", "calibration_tokens": 0}),
    ("gpt2", {"weights": "rrq", "head": "int4"}),
    ("llama", {"weights": "int4"}),
    ("llama", {"weights": "int3"}),
    ("llama", {"weights": "nvfp4"}),
    ("llama3", {"weights": "int6", "weight_rotation": "hadamard"}),
    ("qwen2", {"weights": "int8", "head": "archead"}),
    ("gpt2", {"weights": "int4", "weight_rotation": "hadamard"}),
]


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_a_bundle_computes_what_its_files_say(checkpoint, packed, name, options):
    folder, ids = packed(name, **options), tiny.ids(2, 30)
    expected = stored.expanded(checkpoint(name), folder)(ids).logits
    most = 0.6 if options.get("weights") == "int3" else 0.3
    assert tiny.error(expected, tiny.plain(checkpoint(name))(ids).logits) < most
    model = accel.load(folder, shortlist=0, activation_bits=16, device="cpu")
    assert tiny.error(tiny.decoded_logits(model, ids, 10), expected[:, 10:]) < 3e-4
    stock, ours = (
        own(ids).logits.topk(3).values
        for own in (tiny.plain(folder), accel.load(folder, device="cpu"))
    )
    # A last digit's difference can move an 8-bit activation by a whole step.
    has_8_bits = Checkpoint.find(folder).packing.chosen_activation_bits == 8
    assert tiny.error(stock, ours) < (1e-2 if has_8_bits else 3e-4)
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template
    assert model.generation_config.eos_token_id == tiny.END


@pytest.mark.parametrize("bits", [2, 4, 6])
def test_a_width_reads_only_its_own_planes(llama, packed, tmp_path, bits):
    whole, ids = packed(weights="rrq"), tiny.ids(1, 20)
    folder, later = shutil.copytree(whole, tmp_path / "cut"), stored.PLANES[bits // 2 :]
    tensors = load_file(whole / "model.safetensors")
    kept = {k: x for k, x in tensors.items() if "layers" not in k or not k.endswith(later)}
    save_file(kept, folder / "model.safetensors")
    model = accel.load(folder, weight_bits=bits, activation_bits=16, device="cpu")
    assert tiny.error(model(ids).logits, stored.expanded(llama, whole, bits)(ids).logits) < 3e-4
    assert model.model.layers[0].mlp.down_proj.matrix.nbytes == 128 * 128 * (bits + 0.5) / 8
    with pytest.raises(AccelError, match=f"lacks the tensor .*{later[0]}"):
        accel.load(folder)


def test_the_shortlist_gives_the_dense_heads_likeliest_tokens(llama, packed):
    folder, ids = packed(head="archead"), tiny.ids(4, 100)
    expected = tiny.plain(llama)(ids).logits.topk(3)
    actual, rough = (accel.load(folder, shortlist=n, device="cpu")(ids).logits for n in (None, 0))
    assert_close(actual.topk(3), expected, atol=1e-4, rtol=0)
    assert not torch.equal(rough.argmax(2), actual.argmax(2))


def test_packed_lookups_save_what_the_dense_table_costs(llama, packed):
    folders = (llama, packed(head="archead"), packed(head="archead", embedding="packed"))
    dense, beside, alone = (accel.load(folder, device="cpu") for folder in folders)
    head, table = alone.lm_head.matrix.nbytes, dense.lm_head.matrix.nbytes
    assert beside.get_memory_footprint() == dense.get_memory_footprint() + head
    assert alone.get_memory_footprint() == dense.get_memory_footprint() + head - table


@pytest.mark.parametrize("draft", ["lookup", "drafter", "rrq6"])
@pytest.mark.slow
def test_packed_pages_and_drafts_go_with_it(packed, trained, draft):
    folder, inputs = (
        packed(**BOTH, kv="int4", recent=8),
        encoded(["user: Hi\nassistant:", "a b " * 20]),
    )
    model = accel.load(folder, draft=trained("llama") if draft == "drafter" else draft)
    model = model if draft == "lookup" else alone(model)
    model._accel.estimates.ignores_cost = True
    assert model._accel.parts.kv.settings.kv == "int4"
    assert torch.equal(generated(model, inputs), generated(accel.load(folder), inputs))
    assert accel.stats(model).accepted_tokens > 0


def test_a_cache_format_chosen_at_load_has_the_usual_windows(packed):
    settings = accel.load(packed(weights="rrq"), kv="int4")._accel.parts.kv.settings
    assert (settings.sinks, settings.recent) == (4, 128)


def test_plain_transformers_keeps_16_bit_activations_and_casts(packed):
    folder, ids = packed("llama3", weights="rrq", head="int4"), tiny.ids(1, 20)
    model, expected = (
        transformers.AutoModelForCausalLM.from_pretrained(folder),
        tiny.plain(folder)(ids).logits,
    )
    assert model(ids).logits.dtype is torch.bfloat16
    assert tiny.error(model(ids).logits, expected) < 0.05
    assert model.generate(ids, max_new_tokens=3, min_new_tokens=3).shape == (1, 23)
    assert tiny.error(torch.nn.Module.float(model)(ids).logits, expected) < 1e-3


@pytest.mark.parametrize(
    "start",
    [
        "import accel, transformers",
        "import transformers.modeling_utils, accel",
        "import transformers",
    ],
)
@pytest.mark.slow
def test_from_pretrained_needs_only_the_import(packed, start):
    program = f"{start}; import sys; transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
    done = subprocess.run(
        [sys.executable, "-c", program, packed(head="archead")], capture_output=True, text=True
    )
    if "accel" in start:
        assert (done.returncode, "UNEXPECTED" in done.stderr) == (0, False), done.stderr
    else:
        assert (done.returncode, "mismatch" in done.stderr) == (1, True)


def test_a_packed_head_sits_on_a_bitsandbytes_body(llama, tmp_path):
    pytest.importorskip("bitsandbytes")
    load, ids = transformers.AutoModelForCausalLM.from_pretrained, tiny.ids(2, 30)
    source = tiny.save(tiny.model(hidden_size=64, intermediate_size=128), tmp_path / "dense")
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    body = tiny.save(
        load(source, quantization_config=nf4, device_map="cpu", dtype=torch.float32),
        tmp_path / "nf4",
    )
    expected = load(body, device_map="cpu")(ids).logits.topk(3)
    assert tiny.error(expected.values, tiny.plain(source)(ids).logits.topk(3).values) > 0.01
    with pytest.warns(AccelWarning, match="that tool's kernels"):
        folder = accel.compress(body, tmp_path / "both", head="archead", kv="int8", device="cpu")
        ours = accel.load(folder, kv="exact", device="cpu")
    with pytest.warns(AccelWarning, match="does not apply this bundle's kv settings"):
        theirs = load(folder, device_map="cpu")
    assert type(theirs.model.layers[0].mlp.up_proj).__name__ == "Linear4bit"
    assert theirs.config.quantization_config.body["quant_method"] == "bitsandbytes"
    for model in (ours, theirs):
        assert tiny.error(model(ids).logits.topk(3).values, expected.values) < 0.01
    with pytest.raises(AccelError, match="another tool has quantized"):
        accel.compress(body, tmp_path / "twice", weights="rrq")


def test_it_cannot_be_saved_or_overwritten(packed, tmp_path):
    model = accel.load(packed(weights="rrq"))
    for own in (model, tiny.plain(packed(weights="rrq"))):
        with pytest.raises(AccelError, match="copy its folder"):
            own.save_pretrained(tmp_path)
    with pytest.raises(AccelError, match="new weights"):
        model.load_state_dict(model.state_dict())


@pytest.mark.parametrize(
    ("made", "options", "message"),
    [
        ({"head": "archead"}, {"weight_bits": 4}, "applies to RRQ weights"),
        ({"weights": "rrq"}, {"weight_bits": 3}, "must be 2, 4, 6 or 8"),
        ({"weights": "rrq"}, {"shortlist": 8}, "beside its tied table"),
        ({"weights": "rrq"}, {"weight_bits": 4, "draft": "rrq4"}, "more than 4 bits"),
        ({"weights": "rrq"}, {"base": "."}, "without weights"),
    ],
)
def test_options_that_do_not_apply_are_refused(packed, made, options, message):
    with pytest.raises(AccelError, match=message):
        accel.load(packed(**made), **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, t: q.update(format_version=3), "upgrade accel-llm"),
        (lambda q, t: q["modules"].pop("lm_head"), "lacks 'lm_head'"),
        (lambda q, t: q["modules"]["lm_head"].update(group=32), "groups of 32"),
        (lambda q, t: q["modules"]["lm_head"].update(unit=None), "no valid unit"),
        (lambda q, t: q["modules"]["lm_head"].update(inputs=70), "does not fit the model"),
        (lambda q, t: q.update(body={"quant_method": "novel"}), "unknown 'novel'"),
        (lambda q, t: t.pop("lm_head.weight_left"), "lacks the tensor lm_head.weight_left"),
        (lambda q, t: t.pop("model.norm.weight"), "model.norm.weight"),
        (lambda q, t: t.update({"lm_head.weight": t["lm_head.weight"][1:]}), "has shape"),
        (lambda q, t: t.update({"lm_head.weight": t["lm_head.weight"].short()}), "not torch.uint8"),
        (lambda q, t: t["lm_head.weight_right"].fill_(torch.nan), "not finite"),
    ],
)
def test_damage_is_named(packed, tmp_path, change, message):
    folder = shutil.copytree(packed(**BOTH), tmp_path / "copy")
    config = json.loads((folder / "config.json").read_text())
    tensors = {k: x.clone() for k, x in load_file(folder / "model.safetensors").items()}
    change(config["quantization_config"], tensors)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(AccelError, match=message):
        accel.load(folder)


@pytest.mark.parametrize("name", ["int4", "int3", "nvfp4", "rrq6", "low-rank"])
def test_checkpoints_of_format_2_still_open(name):
    """Never write these fixtures anew: they are what users have stored."""
    folder = FIXTURES.with_name("v2") / "packed"
    expected = load_file(folder / "expected.safetensors")
    model = accel.load(folder / name, activation_bits=16, device="cpu")
    assert tiny.error(model(expected["ids"]).logits, expected[name].float()) < 1e-3


@pytest.mark.parametrize("name", ["archead", "archead-published", "int4-lookups", "rrq"])
def test_bundles_of_format_1_still_open(name):
    """Never write these fixtures anew: they are what users have stored."""
    expected = load_file(FIXTURES / "packed/expected.safetensors")
    as_stored = accel.load(FIXTURES / "packed" / name, device="cpu")
    found = (
        str(as_stored._accel.parts.kv.settings),
        getattr(as_stored.lm_head.matrix, "shortlist", 0),
    )
    assert found == (("int8 balanced", 32) if name == "archead" else ("exact", 0))
    for bits in (2, 4, 6, 8) if name == "rrq" else (None,):
        model = accel.load(
            FIXTURES / "packed" / name, kv="exact", weight_bits=bits, shortlist=0, device="cpu"
        )
        actual = tiny.decoded_logits(model, expected["ids"], 4)
        assert tiny.error(actual, expected[f"{name} {bits}"]) < 1e-3
