import json
from html.parser import HTMLParser
from pathlib import Path

import pytest

from bench.core.results import Section
from bench.report.charts import Point, charts_of

RELEASED = sorted((Path(__file__).parents[1] / "fixtures" / "v1" / "results").glob("*.json"))
MARKUP = '</td></style><script>alert("1")</script><img src=x> $a^$ {{ 7 * 7 }} 日本'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, text):
        self.texts.append(text.strip())


def spread(median):
    return {"median": median, "low": median - 1, "high": median + 2}


def decoding(engine="accel", contexts=(8000, 500)):
    return [
        {"context": n, "engine": engine, "tokens_per_second": spread(40e3 / n)} for n in contexts
    ]


@pytest.fixture
def report(run, tmp_path):
    def call(**changes):
        document = {"format_version": 1, "benchmark": "speed", "date": "2026-01-01"}
        document |= {"machine": {}, "settings": {}, "results": {"decoding": decoding()}}
        (tmp_path / "run.json").write_text(json.dumps(document | changes))
        return run("accel-bench", "report", tmp_path / "run.json", "-o", tmp_path / "page.html")

    return call


def test_released_results_open_whole(run, tmp_path):
    """These fixtures stand for what users have stored. Never regenerate them."""
    assert run("accel-bench", "report", *RELEASED, "-o", tmp_path / "page.html").code == 0
    page, documents = Page(tmp_path / "page.html"), [json.loads(p.read_text()) for p in RELEASED]
    tables = [rows for document in documents for rows in document["results"].values() if rows]
    assert page.tags.count("tr") == sum(1 + len(rows) for rows in tables) > 0
    assert {str(value) for own in documents for value in own["machine"].values()} <= {*page.texts}
    assert "svg" in page.tags and all(link.startswith("#") for link in page.links)


def test_it_reads_what_a_benchmark_has_just_saved(run, llama, tmp_path):
    sizes = ("--context", 40, "--context", 80, "--rounds", 1, "--new-tokens", 2)
    assert run("accel-bench", "speed", llama, *sizes, "-o", tmp_path / "run.json").code == 0
    assert run("accel-bench", "report", tmp_path / "run.json", "-o", tmp_path / "p.html").code == 0
    page = Page(tmp_path / "p.html")
    assert page.tags.count("svg") == 1
    assert any(text.startswith(f"Decoding {llama}, batch 1") for text in page.texts)


def test_names_and_prompts_stay_text(report, tmp_path):
    rows = [row | {"task": MARKUP, MARKUP: 1} for row in decoding(MARKUP)]
    results = {"decoding": rows, "speculation": rows, MARKUP: rows}
    about = {"machine": {MARKUP: MARKUP}, "settings": {"prompts": [MARKUP], "half": "\ud800"}}
    assert report(benchmark=MARKUP, titles={"decoding": MARKUP}, results=results, **about).code == 0
    page = Page(tmp_path / "page.html")
    assert not {"script", "img"} & {*page.tags}
    assert page.texts.count(MARKUP) > 10


def test_a_series_runs_along_its_axis_with_its_spread():
    [chart] = charts_of(Section("decoding", "", decoding()))
    assert chart.series == {"accel": [Point(500, 80, 79, 82), Point(8000, 5, 4, 7)]}
    [chart] = charts_of(Section("decoding", "", decoding(contexts=[8000])))
    assert (chart.x, chart.title) == (None, "Decoding speed: context 8,000")


def test_slots_become_points_and_gaps_are_left_out():
    row = {"drafts": "mine", "slot_1": 0.5, "slot_2": None, "slot_3": float("nan"), "slot_4": 0.2}
    [chart] = charts_of(Section("slots", "", [row]))
    assert [point[:2] for point in chart.series["mine"]] == [(1, 0.5), (4, 0.2)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2}, "version 2, newer"),
        ({"machine": None}, "not a result of accel-bench: it has no valid 'machine'"),
        ({"results": {"decoding": [1]}}, "results.decoding: this is not a list of rows"),
        ({"results": {"a": [{}, {"b": {"median": 1}}]}}, "results.a, row 2: 'b' is no text"),
        ({"results": {"a": [{"b": 10**400}]}}, "row 1: 'b' is no text"),
    ],
)
def test_a_bad_file_is_named_and_the_old_page_stays(report, tmp_path, changes, message):
    (tmp_path / "page.html").write_text("old")
    report(**changes).assert_one_line(message)
    assert (tmp_path / "page.html").read_text() == "old"


def test_a_file_of_the_users_is_never_replaced(run, tmp_path):
    for name, command in (("a.html", ("report", RELEASED[0])), ("a.json", ("kernels",))):
        (tmp_path / name).write_text("mine")
        run("accel-bench", *command, "-o", tmp_path / name).assert_one_line("so it is kept")
        assert (tmp_path / name).read_text() == "mine"
    for _ in range(2):
        assert run("accel-bench", "report", RELEASED[0], "-o", tmp_path / "b.html").code == 0


def test_a_result_is_never_taken_for_the_page(run, tmp_path):
    result = run("accel-bench", "report", "-o", tmp_path / "a.json", RELEASED[0])
    result.assert_one_line("must end in .html")
