"""Checkpoints as fine-tuners and other tools save them."""

import json
import os
import shutil
import threading
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
import transformers

import accel
from accel.hf.cache import CACHE_KEYWORD
from accel.hf.model import runtime_of
from tests import tiny
from tests.commands.running import command, in_process, in_subprocess
from tests.host import third_party
from tests.host.test_bundles import edit_manifest
from tests.host.test_kept_cache import generated, tokens_read
from tests.tiny import error


def edited(source, folder, name, **changes):
    path = shutil.copytree(source, folder, dirs_exist_ok=True) / name
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


@pytest.mark.parametrize("draft", [None, "lookup"])
def test_the_cache_is_used_though_training_turned_it_off(llama, tmp_path, draft):
    source = tiny.save(tiny.model(use_cache=False), tmp_path)
    model, ids = accel.load(source, draft=draft, device="cpu"), tiny.ids(1, 60)
    for cache in (None, accel.new_cache(model)):
        with tokens_read(model) as counts:
            assert torch.equal(generated(model, ids, cache), generated(tiny.plain(llama), ids))
        assert max(counts[1:]) < 12
    assert model(ids)[CACHE_KEYWORD].get_seq_length() == 60


@pytest.mark.parametrize(
    "settings",
    [
        {"stop_strings": ["never to be written"]},
        {"num_return_sequences": 3, "do_sample": True},
        {"return_dict_in_generate": True, "output_scores": True},
        {"prompt_lookup_num_tokens": 4},
        {"num_beams": 3, "num_return_sequences": 2, "max_time": 1e-9, "guidance_scale": 2.0},
    ],
    ids=lambda settings: next(iter(settings)),
)
@pytest.mark.slow
def test_our_own_generation_inherits_nothing_that_it_does_not_want(
    llama, tmp_path, capsys, settings
):
    def outcome(source, output):
        answer = in_process(capsys, "accel", "generate", source, "Hi", "--max-new-tokens", 20)
        assert answer.code == 0, answer.err
        return answer.out, (accel.compress(source, output) / "kv.safetensors").read_bytes()

    source = edited(llama, tmp_path / "model", "generation_config.json", **settings)
    assert outcome(source, tmp_path / "a") == outcome(llama, tmp_path / "b")
    timing = (
        "speed",
        source,
        "--context",
        40,
        "--new-tokens",
        3,
        "--rounds",
        1,
        "--draft",
        "lookup",
    )
    timed = in_process(capsys, "accel-bench", *timing, "--task", "prose", "--answer-tokens", 4)
    assert timed.code == 0, timed.err


def test_a_checkpoints_own_lookup_gives_way_to_our_drafts(llama, tmp_path):
    source = edited(llama, tmp_path, "generation_config.json", prompt_lookup_num_tokens=4)
    ids = tiny.ids(2, 30)
    actual = generated(accel.load(source, draft="lookup", device="cpu"), ids)
    assert torch.equal(actual, generated(tiny.plain(llama), ids))


def test_the_command_stops_at_either_end_token_and_at_stop_strings(llama, tmp_path, capsys):
    def written(source):
        done = in_process(capsys, "accel", "generate", source, "Hi", "--max-new-tokens", 20)
        return int(done.err.split(" written")[0].split()[-1])

    tokenizer = tiny.tokenizer()
    source = edited(llama, tmp_path / "a", "generation_config.json", eos_token_id=0)
    source = edited(
        source, tmp_path / "b", "generation_config.json", suppress_tokens=[0, *range(94, 300)]
    )
    ids = torch.tensor([accel.data.prompts.encode_prompt(tokenizer, "Hi")])
    second = int(tiny.plain(source).generate(ids, max_new_tokens=2)[0, -1])
    word = tokenizer.convert_ids_to_tokens(second)
    assert written(source) == 20
    for name, change in (
        ("tokenizer_config.json", {"eos_token": word}),
        ("generation_config.json", {"eos_token_id": second}),
        ("generation_config.json", {"stop_strings": [word]}),
    ):
        assert written(edited(source, tmp_path / "c", name, **change)) <= 2


def test_linear_scaling_lengthens_the_context(tmp_path):
    rope = {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}
    source = tiny.save(tiny.model(rope_parameters=rope, max_position_embeddings=64), tmp_path / "m")
    model, ids = accel.load(source, device="cpu"), tiny.ids(1, 150)
    assert torch.equal(generated(model, ids), generated(tiny.plain(source), ids))
    with pytest.raises(accel.AccelError, match="context of 256"):
        model(tiny.ids(1, 257))
    bundle = accel.compress(source, tmp_path / "b", kv="kv4-rl")
    edit_manifest(bundle, lambda manifest: manifest["base"]["geometry"].update(context=64))
    assert runtime_of(accel.load(bundle, device="cpu")).model_spec.context == 256


@pytest.mark.parametrize("wide", ["", "norm"], ids=["all tensors", "the norms"])
def test_float32_rounds_nothing_whatever_the_config_says(tmp_path, wide):
    model = tiny.model()
    for name, own in model.named_parameters():
        own.data = own.float() + 1e-3 * torch.randn(own.shape) if wide in name else own.data
    source = edited(
        tiny.save(model, tmp_path / "a"), tmp_path / "b", "config.json", dtype="bfloat16"
    )
    ids = tiny.ids(1, 40)
    actual = accel.load(source, dtype="float32", device="cpu")(ids).logits
    assert error(actual, tiny.plain(source)(ids).logits) < 1e-5


def test_float32_does_not_widen_what_is_stored_in_16_bits(llama):
    assert runtime_of(accel.load(llama, dtype="float32")).weight_dtype is torch.bfloat16


def test_a_bundle_keeps_every_chat_template(llama, tmp_path):
    source, tokenizer = shutil.copytree(llama, tmp_path / "model"), tiny.tokenizer()
    with_tools = "{{ tools | tojson }}" + tokenizer.chat_template
    tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": with_tools}
    tokenizer.save_pretrained(source)
    for _ in range(2):
        bundle = accel.compress(source, tmp_path / "b", kv="kv4-rl", overwrite=True)
    chat, tools = [{"role": "user", "content": "Hi"}], [{"name": "clock"}]
    text = transformers.AutoTokenizer.from_pretrained(bundle).apply_chat_template(
        chat, tools=tools, tokenize=False
    )
    assert text == '[{"name": "clock"}]user: Hi\n'


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "W8A8", "FP8", "FP8_DYNAMIC"])
def test_compressed_tensors_run_as_in_transformers(tmp_path, preset):
    source, ids = third_party.compressed_tensors(tmp_path, preset), tiny.ids(1, 50)
    expected = tiny.plain(source)(ids).logits
    of_format = error(expected, tiny.model(**third_party.SIZES).float()(ids).logits)
    is_dense = "A16" in preset
    for dtype, share in (("float32", 1e-4 if is_dense else 0.2), (None, 0.1 if is_dense else 1)):
        with nullcontext() if is_dense else pytest.warns(accel.AccelWarning, match="another tool"):
            model = accel.load(source, kv="exact", dtype=dtype, device="cpu")
        assert error(model(ids).logits, expected) < share * of_format
        assert generated(model, ids).shape == (1, 62)


def test_a_compressed_body_takes_a_packed_head_and_a_calibrated_cache(tmp_path):
    source, ids = third_party.compressed_tensors(tmp_path / "m", "W4A16"), tiny.ids(1, 50)
    bundle = accel.compress(source, tmp_path / "b", head="int4", kv="int8")
    assert error(accel.load(bundle)(ids).logits, tiny.plain(source)(ids).logits) < 0.15


@pytest.mark.parametrize(
    "names", [("weight_scale_inv", "activation_scale"), ("weight_scale", "input_scale")]
)
def test_fp8_with_a_scale_for_each_tensor_is_the_model_that_it_stands_for(tmp_path, names):
    (source, dense), ids = third_party.per_tensor_fp8(tmp_path, *names), tiny.ids(1, 50)
    for dtype in (None, "float32"):
        model = accel.load(source, dtype=dtype, device="cpu")
        assert error(model(ids).logits, dense(ids).logits) < 0.02


def test_scales_that_nothing_applies_are_refused(tmp_path):
    source, _ = third_party.per_tensor_fp8(tmp_path / "a", "weight_scale", "input_scale")
    with pytest.raises(accel.AccelError, match="applies the scale"):
        accel.load(edited(source, tmp_path / "b", "config.json", quantization_config=None))


class GatedHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("X-Error-Message", "Access to model a/b is restricted.")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD


@pytest.mark.slow
def test_a_gated_repository_gives_the_hubs_reason_and_how_to_log_in(tmp_path):
    with HTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        env |= {"NO_PROXY": "127.0.0.1", "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
        done = in_subprocess(command("accel"), "generate", "a/b", "Hi", env=os.environ | env)
        hub.shutdown()
    done.assert_one_line("Access to model a/b is restricted")
    assert "hf auth login" in done.err
