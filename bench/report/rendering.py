"""Fills the page's template. Everything from a result file is escaped."""

from collections.abc import Sequence

import jinja2

from bench.core import results
from bench.report import drawing
from bench.report.charts import charts_of
from bench.report.saved import Run


def render(runs: Sequence[Run]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bench.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    template = environment.get_template("page.html")
    return template.render(runs=runs, charts_of=charts_of, drawing=drawing, results=results)
