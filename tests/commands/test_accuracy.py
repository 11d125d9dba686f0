import json
from dataclasses import replace
from decimal import Decimal

import pytest

from bench.engines.answering import Answerer
from bench.quality import needles
from bench.quality.accuracy import final_number
from tests import tiny


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("9 * 2 = 18 a day.\n#### 1,018 (from 9)", "1018"),
        ("So she has $12.50.", "12.5"),
        ("It falls to −7", "-7"),
        ("a loss of -$5", "-5"),
        ("16-3", "3"),
        ("Of 1,2,3", "3"),
        ("It is .5", "0.5"),
        ("Done.5", "5"),
        ("No idea.", None),
    ],
)
def test_the_final_number_is_found(text, number):
    assert final_number(text) == (number and Decimal(number))


def test_answers_are_scored_beside_float32s(run, llama, tmp_path, monkeypatch):
    """Random weights know no answer, so each real one is then replaced by a scripted one."""
    script, answer = iter([["1", "2.0", "9", "9"], ["1", "9", "9", "is 4,000"]]), Answerer.answer

    def scripted(*arguments):
        rows = tiny.tokenizer()(next(script), add_special_tokens=False).input_ids
        return replace(answer(*arguments), rows=rows)

    monkeypatch.setattr(Answerer, "answer", scripted)
    (tmp_path / "q.csv").write_text("Question;Answer\nA;1\nBb;1 + 1 #### 2\nC;3\nD;4000\nE;5\n")
    options = ("--questions", tmp_path / "q.csv", "--answers", 4, "--answer-tokens", 4)
    skipped = ("--passages", 0, "--needles", 0)
    result = run("accel-bench", "quality", llama, "--kv", "int4", *options, *skipped, "--json")
    rows = json.loads(result.out)["results"]["accuracy"]
    columns = ("correct", "questions", "standard_error", "gained", "lost")
    assert [[row[c] for c in columns] for row in rows] == [[2, 4, 0.25, 0, 0], [2, 4, 0.25, 1, 1]]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({}, "line 2: the record needs an answer"),
        ({"answer": "blue"}, "line 2: the answer has no number"),
        ({"answer": "1,5"}, "write the answer '1,5' as a number like 1.5"),
        ({"answer": "3/4"}, "write the answer '3/4'"),
        ({"answer": "(2)"}, "write the answer '(2)'"),
        ({"answer": "#DIV/0!"}, "write the answer '#DIV/0!'"),
    ],
)
def test_an_unclear_answer_is_refused_before_any_work(run, llama, tmp_path, record, message):
    lines = [json.dumps({"question": "Why?"} | own) for own in ({"answer": 0}, record)]
    (tmp_path / "q.jsonl").write_text("\n".join(lines))
    result = run("accel-bench", "quality", llama, "--questions", tmp_path / "q.jsonl")
    result.assert_one_line(message)
    assert " ..." not in result.err


def test_needles_are_counted_where_they_lie():
    tokenizer = tiny.tokenizer()
    for ids, own in needles.cases(tokenizer, "text", "abc " * 2000, 900, 8, is_varied=True):
        for needle in own:
            place = tokenizer.decode(ids).index(tokenizer.decode(needle.planted))
            assert place / 900 == pytest.approx(needle.depth, abs=0.02)
    found = needles.by_depth([0.8, 0.1, 0.2], [True, False, True])
    assert found == {"depth_0_to_25": 0.5, "depth_75_to_100": 1}
