import io
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

import accel
from accel.data import prompts
from quant import native
from tests import tiny
from tests.commands.running import command, in_subprocess


def test_compress_inspect_and_generate(run, llama, tmp_path):
    made = run("accel", "compress", llama, "-o", tmp_path / "b", "--kv", "k4v2")
    assert made.code == 0
    assert "4-bit keys, 2-bit values: 0-1" in made.out
    assert run("accel", "inspect", tmp_path / "b").out == made.out
    described = json.loads(run("accel", "inspect", tmp_path / "b", "--json").out)
    assert described["settings"]["kv_transform"] == "balanced"

    answer = run("accel", "generate", tmp_path / "b", "Hello", "--max-new-tokens", 9)
    assert f"k4v2 balanced cache of 105.5 kB; {native.cpu_backend()} kernels" in answer.err


def test_generate_prints_transformers_answer_to_standard_input(run, llama, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Héllo".encode("utf-16"))))
    tokenizer = tiny.tokenizer()
    ids = torch.tensor([prompts.encode_prompt(tokenizer, "Héllo")])
    expected = tiny.plain(llama).generate(ids, max_new_tokens=20)[0, ids.shape[1] :]
    answer = run("accel", "generate", llama, "-", "--max-new-tokens", 20)
    assert answer.out == tokenizer.decode(expected, skip_special_tokens=True) + "\n"


@pytest.mark.slow
def test_an_ascii_terminal_gets_the_whole_answer(llama):
    settings = os.environ | {"PYTHONIOENCODING": "ascii"}
    answer = in_subprocess(command("accel"), "generate", llama, "Hello", env=settings)
    assert answer.code == 0
    assert "?" in answer.out


def test_a_seed_repeats_a_sampled_answer(run, llama):
    options = ("--temperature", 1, "--max-new-tokens", 20, "--seed")
    first, again, other = (run("accel", "generate", llama, "Hi", *options, n) for n in (1, 1, 2))
    drafted = run("accel", "generate", llama, "Hi", *options, 1, "--draft", "lookup")
    assert first.out == again.out == drafted.out != other.out
    assert "passes" in drafted.err


def test_inspect_names_the_sliding_layers(run, checkpoint, tmp_path):
    made = run("accel", "compress", checkpoint("qwen2"), "-o", tmp_path, "--kv", "kv4-rl")
    assert "last 32 tokens: 0" in made.out


def test_doctor_tries_every_backend(run):
    result = run("accel", "doctor", "--json")
    states = {finding["part"]: finding["state"] for finding in json.loads(result.out)}
    assert result.code == 0
    assert all(states[f"{backend} kernels"] == "ok" for backend in native.available_backends())


def test_doctor_fails_on_a_wrong_kernel(run, monkeypatch):
    monkeypatch.setattr("kvcache.kernels.step.write", lambda *_: None)
    result = run("accel", "doctor")
    assert result.code == 1
    assert "FAILED" in result.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "./nowhere", "Hi"], "there is no folder ./nowhere"),
        (["generate", "{empty}", "Hi"], "not a model or bundle"),
        (["generate", "{model}/config.json", "Hi"], "is a file"),
        (["generate", "{model}", "x" * 1100], "context of 1024"),
        (["generate", "{model}", " "], "the prompt is empty"),
        (["generate", "{model}", "Hi", "--kv", "int3"], "unknown kv format 'int3'"),
        (["generate", "{model}", "Hi", "--kv", "int4", "--sinks", "-1"], "sinks must be"),
        (["generate", "{model}", "Hi", "--kv-transform", "oscar"], "applies to packed"),
        (["generate", "{model}", "Hi", "--device", "abacus"], "cannot use the device"),
        (["generate", "{model}", "Hi", "--draft", "magic"], "unknown draft 'magic'"),
        (["generate", "{model}", "Hi", "--dtype", "int8"], "unknown dtype"),
        (["compress", "{model}", "-o", "{empty}", "--kv", "exact"], "compresses nothing"),
        (["compress", "{model}", "-o", "{empty}", "--data", "none.txt"], "no file or folder"),
        (["compress", "{model}", "-o", "{model}/config.json/b"], "not a writable folder"),
        (["inspect", "{model}"], "no accel.json"),
    ],
)
def test_bad_input_gets_one_line(run, llama, tmp_path, arguments, message):
    filled = [argument.format(model=llama, empty=tmp_path) for argument in arguments]
    run("accel", *filled).assert_one_line(message)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_truncated_checkpoint_gets_one_line(run, llama, tmp_path, name):
    folder = shutil.copytree(llama, tmp_path / "cut")
    os.truncate(folder / name, (folder / name).stat().st_size // 2)
    run("accel", "generate", folder, "Hi").assert_one_line(str(folder))


class EmptyHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    do_GET = do_HEAD


@pytest.mark.slow
def test_an_unknown_model_gets_one_line(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        result = in_subprocess(command("accel"), "generate", "no/such", "Hi", env=settings)
        hub.shutdown()
    result.assert_one_line("'no/such' is not a folder, and could not be fetched")


@pytest.mark.slow
def test_a_write_that_runs_out_of_room_leaves_nothing(llama, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    arguments = (command("accel"), "compress", llama, "-o", tmp_path / "b")
    in_subprocess(*arguments, preexec_fn=limit_files).assert_one_line("cannot write")
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_ctrl_c_during_compress_keeps_the_old_bundle(llama, tmp_path):
    manifest = accel.compress(llama, tmp_path / "b", kv="kv4-rl") / "accel.json"
    before = manifest.read_text()
    arguments = [command("accel"), "compress", llama, "-o", manifest.parent, "--overwrite"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline() == "Writing text ...\n"
        process.send_signal(signal.SIGINT)
        assert process.stderr.read().splitlines()[-1] == "accel: interrupted"
    assert process.returncode == 130
    assert manifest.read_text() == before
    assert list(tmp_path.iterdir()) == [manifest.parent]


@pytest.mark.parametrize("line", ["accel", "accel compress", "accel-bench", "accel-bench speed"])
def test_help_does_not_import_torch(line):
    name, *words = line.split()
    result = in_subprocess(sys.executable, "-X", "importtime", command(name), *words, "--help")
    imported = {line.rpartition("|")[2].strip() for line in result.err.splitlines()}
    assert "Usage" in result.out
    assert "typer" in imported
    assert not imported & {"torch", "transformers"}


@pytest.mark.parametrize(("name", "is_fatal"), [("quant.py", True), ("bench.py", False)])
def test_a_users_file_that_hides_a_package_is_named(tmp_path, name, is_fatal):
    (tmp_path / name).touch()
    result = in_subprocess(sys.executable, "-c", "import accel", cwd=tmp_path)
    assert f"{tmp_path / name} hides" in result.err
    assert bool(result.code) == is_fatal
