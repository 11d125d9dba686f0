"""Draws a chart's lines. Its title and legend are HTML, so no user's text is ever in the SVG."""

import io

from matplotlib import colormaps, rc_context
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator

from bench.core.results import heading
from bench.report.charts import Chart

# Each marker with the character that stands for it in the legend.
_MARKERS = (("o", "●"), ("s", "■"), ("^", "▲"), ("D", "◆"), ("v", "▼"))
# Smaller divergences are rounding, and would take most of a logarithmic axis.
KL_FLOOR = 1e-4
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


def colour(index: int) -> str:
    palette = colormaps["tab10"]
    return to_hex(palette(index % palette.N))


def marker(index: int) -> tuple[str, str]:
    """With the colour, it tells 50 series apart."""
    return _MARKERS[(index + index // 10) % len(_MARKERS)]


def as_svg(chart: Chart) -> str:
    assert chart.x
    figure = Figure((5.6, 3.4), layout="constrained")
    panel = figure.subplots()
    for index, points in enumerate(chart.series.values()):
        x, median, low, high = zip(*points, strict=True)
        panel.plot(x, median, marker=marker(index)[0], color=colour(index), clip_on=False)
        panel.vlines(x, low, high, color=colour(index))
    every_point = [point for points in chart.series.values() for point in points]
    if chart.x in ("context", "concurrency"):
        panel.set_xscale("symlog", linthresh=1)
        panel.set_xticks(sorted({point.x for point in every_point}))
        panel.xaxis.set_major_formatter("{x:,.0f}")
        panel.xaxis.set_minor_locator(NullLocator())
    elif chart.x.endswith("bytes"):
        panel.set_xlim(left=0)
        panel.xaxis.set_major_formatter(EngFormatter("B"))
    else:
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    if chart.y == "kl":
        panel.set_yscale("symlog", linthresh=KL_FLOOR, linscale=0.3)
        panel.yaxis.set_major_formatter("{x:g}")
    highest = max(point.high for point in every_point)
    top = max(2 * highest, 2 * KL_FLOOR) if chart.y == "kl" else 1.08 * highest or 1
    panel.set(xlabel=heading(chart.x), ylabel=heading(chart.y), ylim=(0, top))
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(alpha=0.3)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "accel"}):
        figure.savefig(text := io.StringIO(), format="svg", metadata=_NO_METADATA)
    return "<svg" + text.getvalue().partition("<svg")[2]
