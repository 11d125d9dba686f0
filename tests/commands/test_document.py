import pytest
import torch

import accel
from accel.io.checkpoint import Checkpoint
from accel.utils.progress import silent
from bench.core import disk_cache
from bench.core.candidates import candidates
from bench.document import peers
from bench.document.readers import Reader, Resuming
from bench.document.requests import Task, requests
from bench.engines.answering import Answerer
from bench.engines.llama_cpp.engine import Library
from bench.engines.llama_cpp.peers import Peers, Request
from tests import tiny
from tests.commands.test_bench import results

TEXT = ("fruit", "Apples and pears, apples and plums. " * 40)


def asked_of(folder, task=Task.SUMMARY):
    return requests(Checkpoint.find(folder).require_tokenizer(), task, TEXT, 200)


def greedy(model, prompt, tokens):
    written = model.generate(torch.tensor([prompt]), max_new_tokens=tokens, do_sample=False)
    return written[0, len(prompt) :].tolist()


@pytest.mark.parametrize("task", ["summary", "edit"])
def test_the_stack_is_timed_with_and_without_drafts_and_scored(run, llama, task):
    options = ("--task", task, "--context", 700, "--answer-tokens", 12, "--rounds", 2)
    found = results(run, "document", llama, "--kv", "exact", "--kv", "int4", *options)
    peer, exact, drafting, packed, _ = found["document"]
    assert peer["engine"].startswith("transformers")
    assert exact["kl"] < 1e-6 < packed["kl"]
    assert exact["saving_over_bfloat16"] < 1 < packed["saving_over_bfloat16"]
    assert drafting["output"] == "identical to plain"
    assert set(drafting["over_transformers"]) == {"median", "low", "high"}
    assert len({row["request"] for row in found["answers"]}) == 2
    assert len(found["peer_settings"]) == 2


@pytest.mark.parametrize("is_ours", [False, True])
def test_an_answer_from_the_kept_cache_is_that_of_the_whole_prompt(llama, is_ours):
    asked, plain = asked_of(llama), tiny.plain(llama)
    if is_ours:
        model = accel.load(llama, device="cpu")
        way = Resuming(Reader.accel(model, asked.shared), Answerer(model, sources={}))
    else:
        way = Resuming(Reader.plain(plain, asked.shared), Answerer(plain))
    assert len(asked.shared) >= 200
    for prompt in asked.prompts:
        assert way.answer([prompt], 8).rows == [greedy(plain, prompt, 8)]


def test_lookup_in_llama_cpp_saves_passes_and_keeps_its_answer(llama):
    pytest.importorskip("llama_cpp", reason="the llama-cpp extra is not installed")
    asked = asked_of(llama, Task.EDIT)
    chosen, request = candidates([str(llama)], {}, ["exact"]), Request(True, ["F16"])
    with disk_cache.opened(None, chosen[0].checkpoint) as cache, Library() as library:
        theirs = Peers(request, chosen, [], cache, silent)
        ways = peers.llama_cpp(theirs, library, asked, 512, frozenset(), silent)
        drafting = ways["llama.cpp F16, lookup of 2"]
        plain = type(drafting)(drafting.reader, frozenset())
        pairs = [[way.answer([p], 64) for way in (plain, drafting)] for p in asked.prompts]
    assert (len(ways), len(theirs.trials)) == (3, 4)
    assert all(slow.rows == fast.rows for slow, fast in pairs)
    assert sum(fast.passes for _, fast in pairs) < sum(slow.passes for slow, _ in pairs)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("1 2 3 " * 50, ("--task", "edit"), "no word of five letters"),
        ("Short.", (), "tokens"),
        ("Apples. " * 50, ("--answer-tokens", 10**6), "past the model's context"),
    ],
)
def test_a_document_that_cannot_be_used_is_refused(run, llama, tmp_path, text, options, cause):
    (tmp_path / "text.txt").write_text(text)
    arguments = ("--data", tmp_path / "text.txt", "--context", 100, *options)
    result = run("accel-bench", "document", llama, *arguments)
    assert result.code != 0
    assert cause in result.err
