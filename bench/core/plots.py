"""Results as pictures."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from accel.config.kv import EXACT
from accel.io.staging import staged_file
from bench.core.results import NAME_PARTS, Row


def plot_quality(divergence: Sequence[Row], needles: Sequence[Row], path: Path) -> None:
    """A column for each cache format, and in it a line for each policy."""
    from matplotlib.figure import Figure

    found = {row["setting"]: {"found": row["found"] / row["needles"]} for row in needles}
    rows = [row | found.get(row["setting"], {}) for row in divergence]
    rows = [row for row in rows if row["position"] == rows[0]["position"]]
    formats, policies = ([*dict.fromkeys(row[key] for row in rows)] for key in NAME_PARTS)
    measures = {"kl": "KL to float32, nats"}
    if found:
        measures["found"] = "Share of needles found"
    figure = Figure((1 + 3.2 * len(formats), 0.8 + 2.7 * len(measures)), layout="constrained")
    panels = figure.subplots(len(measures), len(formats), sharex="col", sharey="row", squeeze=False)
    for (measure, label), panel_row in zip(measures.items(), panels, strict=True):
        for kv, panel in zip(formats, panel_row, strict=True):
            for colour, policy in enumerate(policies):
                points = sorted(
                    (100 / row["saving_over_bfloat16"], row[measure])
                    for row in rows
                    if (row["kv_format"], row["policy"]) == (kv, policy)
                )
                style = {"marker": "o" if policy else "*", "color": f"C{colour}", "markersize": 5}
                panel.plot(*zip(*points, strict=True), label=policy or "no eviction", **style)
            panel.set_xlim(left=0)
            panel.xaxis.set_major_formatter("{x:g}%")
            panel.grid(alpha=0.3)
        panel_row[0].set_ylabel(label)
    for kv, panel in zip(formats, panels[0], strict=True):
        panel.set_title("exact, in float32" if kv == EXACT else kv)
    figure.supxlabel("Bytes held, as a share of a whole bfloat16 cache", fontsize="medium")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    _save(figure, path)


def plot_scan_errors(rows: Sequence[Row], path: Path) -> None:
    """A scan with a single row is drawn as a horizontal line."""
    from matplotlib.figure import Figure

    figure = Figure((7, 4), layout="constrained")
    panel = figure.subplots()
    for colour, name in enumerate(dict.fromkeys(row["scan"] for row in rows)):
        points = [(row["bits_read"], row["error"]) for row in rows if row["scan"] == name]
        if len(points) > 1:
            panel.plot(*zip(*points, strict=True), "o-", label=name, color=f"C{colour}")
        else:
            panel.axhline(points[0][1], linestyle=":", label=name, color=f"C{colour}")
    panel.set(xlabel="Bits read of each key", ylabel="Relative error of attention", yscale="log")
    panel.yaxis.set_major_formatter("{x:g}")
    panel.yaxis.set_minor_formatter("{x:g}")
    panel.grid(alpha=0.3, which="both")
    panel.legend()
    _save(figure, path)


def plot_learning(rows: Sequence[Row], streams: Sequence[str], path: Path) -> None:
    """A line for each stream's held-out prompts, drawn heavier while that stream runs."""
    from matplotlib.figure import Figure

    figure = Figure((7, 4), layout="constrained")
    panel, minutes = figure.subplots(), [row["minute"] for row in rows]
    for colour, name in enumerate(streams):
        values = [row[f"on {name}"] for row in rows]
        style: dict[str, Any] = {"color": f"C{colour}"}
        running = [at for at, row in enumerate(rows) if row["stream"] == name]
        span = slice(max(0, running[0] - 1), running[-1] + 1)
        panel.plot(minutes, values, ".-", linewidth=0.7, **style)
        panel.plot(minutes[span], values[span], "o-", linewidth=2.5, label=name, **style)
        panel.axhline(values[0], linestyle=":", label=f"{name}, at the start", **style)
        panel.axvspan(minutes[span][0], minutes[span][-1], alpha=0.07, linewidth=0, **style)
    panel.set(xlabel="Minutes; the shade is the stream that runs", xlim=(0, minutes[-1]))
    panel.set_ylabel("Tokens per pass on held-out prompts")
    panel.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=len(streams))
    _save(figure, path)


def _save(figure: Any, path: Path) -> None:
    from matplotlib import rc_context

    # Text stays text, and the same figures give the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "accel"}), staged_file(path) as staged:
        figure.savefig(staged, metadata={"Date": None} if path.suffix.lower() == ".svg" else None)
