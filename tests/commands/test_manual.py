"""The manual's examples run, on a tiny model, and its commands and links exist."""

import json
import re
import shlex

import pytest
import torch
import typer.main

import accel
import accel.cli.app
import bench.cli
from tests import manual, tiny
from tests.conftest import SMOL

APPS = {"accel": accel.cli.app.app, "accel-bench": bench.cli.app}
SGLANG_FLAGS = {"--tp", "--enable-metrics", "--max-total-tokens", "--max-running-requests"}
SGLANG_FLAGS |= {"--speculative-algorithm", "--speculative-draft-model-path", "--lora-paths"}
# These have a test of their own, or need a server.
APART = ("docs/benchmarks.md", "docs/serving.md")


def commands(page):
    """Those in blocks and in the text, as lists of words."""
    lines = "".join(manual.blocks(page, "sh")).replace("\\\n", " ").splitlines()
    lines += re.findall(r"`(accel(?:-bench)? [^`]+)`", manual.text(page))
    own = (line for line in lines if line.partition(" ")[0] in APPS)
    return [shlex.split(re.sub(r"[][]|'s\b", "", line), comments=True) for line in own]


@pytest.fixture
def names(llama, tmp_path, monkeypatch):
    """What the examples take as given."""
    monkeypatch.chdir(tmp_path)
    return {"accel": accel, "MODEL": str(llama), "inputs": {"input_ids": tiny.ids(1, 9)}}


@pytest.mark.filterwarnings("ignore:the scan would start")
@pytest.mark.parametrize(
    "page", [page for page in manual.PAGES if page not in APART and manual.blocks(page, "python")]
)
def test_the_python_examples_run(names, page):
    for block in manual.blocks(page, "python"):
        exec(block.replace(SMOL, names["MODEL"]), names)
    assert names["model"].generate(tiny.ids(1, 4), max_new_tokens=1).shape == (1, 5)


@pytest.mark.slow
def test_lm_eval_scores_the_models_own_answers(names, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets", reason="lm-eval is not installed")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    model, tokenizer, records = accel.load(names["MODEL"], kv="int4"), tiny.tokenizer(), []
    for number in range(1, 5):
        question = "Why is that? " * 10 * number
        ids = torch.tensor([tokenizer(f"Question: {question}\nAnswer:").input_ids])
        answer = model.generate(ids, max_new_tokens=32)[0, ids.shape[1] :]
        text = tokenizer.decode(answer, skip_special_tokens=True) if number > 1 else "wrong"
        records.append(json.dumps({"question": question, "answer": text}))
    (tmp_path / "questions.jsonl").write_text("\n".join(records))
    [recipe] = manual.blocks("docs/benchmarks.md", "python")
    exec(recipe, names)
    assert names["scores"]["results"]["mine"]["exact_match,none"] == 0.75


def test_the_first_steps_end_in_a_report(run, names, tmp_path):
    for line in manual.blocks("docs/getting-started.md", "sh")[1].splitlines():
        result = run(*shlex.split(line.replace(SMOL, names["MODEL"])))
        assert result.code == 0, result.err
    assert "accel int4" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [page for page in manual.PAGES if commands(page)])
def test_every_command_and_flag_exists(page):
    for program, name, *words in commands(page):
        command = typer.main.get_command(APPS[program]).commands[name]
        known = {flag for own in command.params for flag in (*own.opts, *own.secondary_opts)}
        known |= SGLANG_FLAGS if (program, name) == ("accel", "serve") else set()
        assert {word for word in words if word.startswith("-")} <= known, words


@pytest.mark.parametrize("page", manual.PAGES)
def test_every_link_and_path_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", manual.text(page)):
        target = (manual.ROOT / page).parent / file if file else manual.ROOT / page
        titles = re.findall(r"^#+ (.*)", manual.text(target), re.MULTILINE) if anchor else [""]
        assert target.exists()
        assert anchor in [re.sub(r"[^\w -]", "", own).lower().replace(" ", "-") for own in titles]
    folders = "accel|bench|csrc|drafters|kvcache|quant|scripts|tests"
    paths = re.findall(rf"`((?:{folders})/[\w./-]*)`", manual.text(page))
    assert not [path for path in paths if not (manual.ROOT / path).exists()]
