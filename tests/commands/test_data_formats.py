"""Data sets as they are published, and logs as they are archived."""

import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

import accel
from accel.data import records
from accel.data.samples import Sample, read_answered, read_samples


def chat(*contents, system=None):
    roles = ["user", "assistant"] * len(contents)
    first = [{"role": "system", "content": system}] if system else []
    turns = [{"role": role, "content": own} for role, own in zip(roles, contents, strict=False)]
    return Sample(messages=(*first, *turns))


def shared(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


CASES = {
    "text": ({"id": 1, "Text": "Café"}, Sample("Café")),
    "messages": ({"messages": list(chat("Hi", "Ho").messages)}, chat("Hi", "Ho")),
    "sharegpt": (
        {
            "id": "a",
            "conversations": shared(("system", "Be brief"), ("human", "Hi"), ("gpt", "Ho")),
        },
        chat("Hi", "Ho", system="Be brief"),
    ),
    "alpaca": ({"instruction": "Add", "input": "1, 2", "output": "3"}, chat("Add\n\n1, 2", "3")),
    "alpaca without input": ({"instruction": "Hi", "input": "", "output": "Ho"}, chat("Hi", "Ho")),
    "alpaca with its text": ({"instruction": "Hi", "output": "Ho", "text": "All"}, Sample("All")),
    "dolly": (
        {"instruction": "Who?", "context": "Ann", "response": "She"},
        chat("Who?\n\nAnn", "She"),
    ),
    "completion": ({"prompt": "Hi", "completion": "Ho"}, chat("Hi", "Ho")),
    "a number as completion": ({"prompt": "1+1", "completion": 2}, chat("1+1", "2")),
    "no completion": ({"prompt": "Hi", "completion": None}, chat("Hi")),
    "chat completion": (
        {"prompt": [chat("Hi").messages[0]], "completion": [chat("Hi", "Ho").messages[1]]},
        chat("Hi", "Ho"),
    ),
}


def saved(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        return path
    if ".csv" in path.name:
        cells = [
            [v if isinstance(v, str | None) else json.dumps(v) for v in r.values()] for r in rows
        ]
        csv.writer(table := io.StringIO()).writerows([list(rows[0]), *cells])
        text = table.getvalue()
    else:
        text = "\n".join(map(json.dumps, rows)) if ".jsonl" in path.name else json.dumps(rows)
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


NAMES = ["a.parquet", "a.jsonl", "a.json", "a.csv", "a.jsonl.gz", "a.csv.gz"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("case", CASES)
def test_each_layout_gives_the_same_samples_in_each_container(tmp_path, case, name):
    record, expected = CASES[case]
    assert read_samples(saved(tmp_path / name, [record, record])) == [expected] * 2


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({"conversations": [CASES["messages"][0]] * 2}, [chat("Hi", "Ho")] * 2),
        ({"instruction": "Be brief", "data": ["a", {"text": "b"}]}, [Sample("a"), Sample("b")]),
        ({"instruction": "Hi", "output": "Ho", "tags": ["a"]}, [chat("Hi", "Ho")]),
        (CASES["sharegpt"][0], [CASES["sharegpt"][1]]),
    ],
)
def test_one_object_is_a_record_or_holds_them(tmp_path, content, expected):
    assert read_samples(saved(tmp_path / "a.json", content)) == expected


@pytest.mark.parametrize("completion", [{"choices": []}, ["a", "b"]])
def test_a_completion_that_is_no_answer_is_left_out(tmp_path, completion):
    path = saved(tmp_path / "a.jsonl", [{"prompt": "Hi", "completion": completion}])
    with pytest.warns(accel.AccelWarning, match="completion is left out"):
        assert read_samples(path) == [chat("Hi")]


@pytest.mark.parametrize("name", NAMES)
def test_questions_take_a_field_too(tmp_path, name):
    path = saved(tmp_path / name, [{"problem": "What is 1+1?", "answer": "2"}])
    assert [row[1:] for row in read_answered(path, "problem")] == [(Sample("What is 1+1?"), "2")]


def test_sharegpts_tool_calls_reach_the_template(tmp_path):
    call = json.dumps({"name": "add", "arguments": {"a": 1}})
    turns = shared(("human", "Go"), ("function_call", call), ("observation", "2"), ("gpt", "Two"))
    [sample] = read_samples(saved(tmp_path / "a.json", [{"conversations": turns}]))
    assert [own["role"] for own in sample.messages] == ["user", "assistant", "tool", "assistant"]
    assert sample.messages[1]["tool_calls"][0]["function"] == json.loads(call)


@pytest.mark.parametrize("name", NAMES)
def test_any_field_is_read_by_name_and_an_error_lists_the_fields(tmp_path, name):
    record = {"id": "7", "Body": "A story", "dialog": list(chat("Hi", "Ho").messages)}
    path = saved(tmp_path / name, [record, record])
    assert read_samples(path, "body") == [Sample("A story")] * 2
    assert read_samples(path, "Dialog") == [chat("Hi", "Ho")] * 2
    for field in (None, "bdy"):
        with pytest.raises(accel.AccelError, match=r"\(it has id, body, dialog\).*--data-field"):
            read_samples(path, field)


def test_a_field_overrides_the_usual_ones(tmp_path):
    path = saved(tmp_path / "a.jsonl", [CASES["alpaca with its text"][0]])
    assert read_samples(path, "instruction") == [chat("Hi", "Ho")]
    assert read_samples(path, "output") == [Sample("Ho")]


def test_a_folder_with_a_field_leaves_out_its_readme(tmp_path):
    saved(tmp_path / "train.parquet", [{"body": "A story", "image": b"\x89PNG"}])
    (tmp_path / "README.md").write_text("A data set")
    with pytest.warns(accel.AccelWarning, match=r"skipped 1 .*README\.md"):
        assert read_samples(tmp_path, "body") == [Sample("A story")]
    with pytest.raises(accel.AccelError, match="is plain text, so it has no field body"):
        read_samples(tmp_path / "README.md", "body")


def test_gzipped_text_is_text(tmp_path):
    (tmp_path / "a.txt.GZ").write_bytes(gzip.compress("Café\r\n".encode("utf-16")))
    assert read_samples(tmp_path) == [Sample("Café")]


@pytest.mark.parametrize(("name", "message"), [("a.parquet", "as Parquet"), ("a.json.gz", "whole")])
def test_a_truncated_file_is_refused(tmp_path, name, message):
    path = saved(tmp_path / name, [{"text": "A story"}])
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(accel.AccelError, match=f"{name}.*{message}"):
        read_samples(path)


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl.gz"])
def test_the_limit_counts_unpacked_bytes(tmp_path, monkeypatch, name):
    monkeypatch.setattr(records, "max_bytes", lambda: 50_000)
    path = saved(tmp_path / name, [{"text": "a" * 1000}] * 100)
    assert path.stat().st_size < 50_000
    with pytest.raises(accel.AccelError, match="more than 50,000 bytes"):
        read_samples(path)


def test_the_commands_take_a_field(run, llama, tmp_path):
    data = saved(tmp_path / "a.parquet", [{"body": f"Story {n} of many. " * 9} for n in range(40)])
    given = ("--data", data, "--data-field", "body")
    assert "source a.parquet" in run("accel", "compress", llama, "-o", tmp_path / "b", *given).out
    sizes = ("--history", 64, "--scored", 8, "--needles", 0, "--kv", "int8")
    assert "a.parquet" in run("accel-bench", "quality", llama, *given, *sizes).out
    wrong = ("-o", tmp_path / "c", "--data-field", "bdy")
    run("accel", "train-drafter", llama, *wrong, "--data", data).assert_one_line("it has body")
    run("accel", "compress", llama, *wrong).assert_one_line("data_field applies to a data file")
