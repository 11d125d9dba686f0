"""The `accel-bench` command. Commands import torch when they run, so that help is quick."""

from accel.cli import terminal
from bench.document.command import document
from bench.documents.command import documents
from bench.kernels.command import kernels
from bench.lossy.command import lossy
from bench.quality.command import quality
from bench.report.command import report
from bench.scan.command import scan
from bench.serving.command import learn, serve
from bench.speed.command import drafters, speed
from bench.tune.command import tune

app = terminal.new_app("Measure accel's speed and quality on this CPU or GPU, or a server's.")
for command in (
    speed,
    drafters,
    quality,
    lossy,
    kernels,
    scan,
    document,
    documents,
    serve,
    learn,
    tune,
    report,
):
    app.command()(command)


def main() -> None:
    terminal.run(app, "accel-bench")
