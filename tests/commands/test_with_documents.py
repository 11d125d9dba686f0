"""`accel generate --document`, and `accel-bench documents`."""

import json

import pytest
import torch

import accel
from bench.documents.blending import BlendingCache
from tests import tiny
from tests.documents.models import with_random_adapters

TEXTS = {
    "a.txt": "Größe first.\nOf two lines, and long enough.\n",
    "b.txt": "The second one.\n" * 9,
}


@pytest.fixture
def files(tmp_path):
    for name, text in TEXTS.items():
        (tmp_path / name).write_text(text)
    return [["--document", tmp_path / name] for name in TEXTS]


def generate(run, source, *flags):
    result = run("accel", "generate", source, "Which?", "--max-new-tokens", 12, *flags)
    assert result.code == 0, result.err
    return result


def test_without_a_folder_documents_are_one_exact_prompt(run, llama, files, tmp_path):
    prompt = "".join(f"{text.strip()}\n\n" for text in TEXTS.values()) + "Which?"
    expected = run("accel", "generate", llama, prompt, "--max-new-tokens", 12).out
    result = generate(run, llama, *files[0], *files[1])
    assert result.out == expected and "Reading" in result.err
    edited = TEXTS["a.txt"].replace("\n", " \r\n").replace("ö", "o\u0308").replace("f t", "f\xa0t")
    (tmp_path / "a.txt").write_bytes(edited.encode("utf-16"))
    assert generate(run, llama, *files[0], *files[1]).out == expected


def test_a_folder_spares_the_second_reading(run, llama, attuned, files, tmp_path):
    folder = ("--document-dir", tmp_path / "stored")
    first = generate(run, llama, *files[0], *files[1], *folder)
    assert "Reading" in first.err and "--documents attuner" in first.err
    assert "Reading" not in generate(run, llama, *files[1], *files[0], *folder).err
    generate(run, attuned, *files[0], *files[1], *folder)
    second = generate(run, attuned, *files[1], *files[0], *folder)
    assert "Reading" not in second.err and "warning" not in second.err
    assert "17 tokens read for a prompt of 215" in second.err
    alone = [generate(run, llama, *files[1], *own) for own in ((), folder, folder)]
    assert len({x.out for x in alone}) == 1 and "Reading" not in alone[2].err


def test_comem_takes_more_than_the_context(run, llama, files, tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"Line {n}. " for n in range(900)))
    run("accel", "generate", llama, "Which?", *files[0]).assert_one_line("--documents comem")
    assert "without adapters" in generate(run, llama, *files[0], "--documents", "comem").err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b" \n", "holds no text"),
        (b"%PDF-1.7\n", "is PDF"),
        (bytes(99), "binary"),
    ],
)
def test_a_bad_document_is_named(run, llama, tmp_path, content, message):
    if content:
        (tmp_path / "x").write_bytes(content)
    run("accel", "generate", llama, "Which?", "--document", tmp_path / "x").assert_one_line(message)


def test_a_folder_needs_documents(run, llama, tmp_path):
    run("accel", "generate", llama, "Hi", "--document-dir", tmp_path).assert_one_line("--document")
    run("accel", "generate", llama, "Hi", "--document-gb", 1).assert_one_line("--document-dir")


@pytest.mark.slow
def test_the_benchmark_compares_every_method(run, tmp_path):
    source = tiny.save(tiny.model(max_position_embeddings=4096), tmp_path / "m")
    bundles = [with_random_adapters(source, tmp_path / name, name) for name in ("attuner", "comem")]
    sizes = (
        "--saved-tokens 900 --tokens 200 --sets 2 --set-tokens 200 --memory-tokens 5000 --facts 3"
    )
    result = run(
        "accel-bench",
        "documents",
        *bundles,
        *sizes.split(),
        "--kv",
        "int4",
        "--rounds",
        1,
        "--json",
    )
    assert result.code == 0, result.err
    found = json.loads(result.out)["results"]
    names = ["full prefill", "joined", "15% recomputed", "attuner"]
    names += ["comem's chunks, prefilled", "comem, no LoRA", "comem"]
    assert [[row["method"] for row in found[x]] for x in ("stored", "picking")] == [names] * 2
    assert found["saved"][1]["same_tokens"] and found["picking"][0]["questions"] == 24
    assert [row["retrieved"] for row in found["memory"]] == [3, 3, 3]


def test_recomputing_every_token_is_full_prefill(llama, tmp_path):
    model, parts, asked = accel.load(llama), list(tiny.ids(3, 150)), tiny.ids(1, 5)
    ids = torch.cat([*parts, asked[0]])[None]
    errors = [
        tiny.error(
            tiny.forward(model, asked, BlendingCache(model, tmp_path, share).compose(parts)),
            model(ids).logits[:, -5:],
        )
        for share in (1, 0.5, 0.01)
    ]
    assert errors[0] < 1e-4 < errors[1] < errors[2]
