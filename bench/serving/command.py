"""The commands of `accel-bench` that measure a running server."""

from pathlib import Path
from typing import Annotated, Any

import typer

from accel.cli import terminal
from accel.cli.flags import AsJson, flags
from accel.config.data import FieldOptions
from accel.config.model import LoadOptions, MethodOptions
from accel.config.schema import validate
from accel.errors import AccelError
from bench.core.reporting import Output, Rounds, data_flags, plot_option, report, take_texts

ServedModel = Annotated[str | None, typer.Option(help="The first one listed, by default.")]
ApiKey = Annotated[str | None, typer.Option(envvar="ACCEL_API_KEY", help="Sent to every URL.")]
Timeout = Annotated[float, typer.Option(min=1, help="Seconds allowed for a request.")]


@data_flags
@flags(MethodOptions, without=("documents",))
def serve(
    call: typer.Context,
    urls: Annotated[
        list[str], typer.Argument(metavar="URL...", help="Servers that speak OpenAI's API.")
    ],
    concurrency: Annotated[
        list[int] | None,
        typer.Option(min=1, max=1024, help="Requests at once (default 1, 4 and 16). Repeatable."),
    ] = None,
    context: Annotated[
        int, typer.Option(min=1, max=1 << 22, help="About how many tokens a prompt has.")
    ] = 256,
    new_tokens: Annotated[int, typer.Option(min=2, help="Tokens in each answer.")] = 64,
    rounds: Rounds = 3,
    shared_prefix: Annotated[
        bool, typer.Option("--shared-prefix", help="Prompts differ only at their ends.")
    ] = False,
    python_api: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL_OR_DIR",
            help="Compare with this model in this process. Give it the server's options too.",
        ),
    ] = None,
    model: ServedModel = None,
    api_key: ApiKey = None,
    timeout: Timeout = 600,
    as_json: AsJson = False,
    output: Output = None,
    **options: Any,
) -> None:
    """Throughput and latency of running servers. Several are compared with the first."""
    from bench.serving.client import Client, Completing
    from bench.serving.load import serving

    text = "\n\n".join(take_texts(options).values())
    methods = validate(LoadOptions, options)
    levels = concurrency or ((1,) if python_api else (1, 4, 16))
    if methods and not python_api:
        raise AccelError("the options of a model are for --python-api; a server has its own")
    if python_api and (max(levels) > 1 or shared_prefix):
        raise AccelError("--python-api takes one request at a time, and no --shared-prefix")
    clients: list[Completing] = [Client(url, model, api_key, timeout) for url in urls]
    if python_api:
        from bench.serving.python_api import PythonAPI

        clients.insert(0, PythonAPI(python_api, methods))
    with terminal.progress_bars() as progress:
        section = serving(
            clients, text, levels, context, new_tokens, rounds, shared_prefix, progress
        )
    del call.params["api_key"]
    report(call, [section], as_json, output)


@flags(FieldOptions)
def learn(
    call: typer.Context,
    url: Annotated[
        str, typer.Argument(metavar="URL", help="A server with --learn and --enable-metrics.")
    ],
    prompts: Annotated[
        list[str],
        typer.Option(
            metavar="FILE",
            help="A stream of prompts, or python for functions to complete. Repeatable.",
        ),
    ],
    minutes: Annotated[
        float, typer.Option(min=0.01, max=1440, help="How long each stream lasts.")
    ] = 20,
    probes: Annotated[int, typer.Option(min=1, help="Measurements during each stream.")] = 5,
    held_out: Annotated[int, typer.Option(min=1, help="Held-out prompts of each stream.")] = 12,
    concurrency: Annotated[int, typer.Option(min=1, max=1024, help="Requests at once.")] = 8,
    answer_tokens: Annotated[int, typer.Option(min=2, help="The longest answer.")] = 192,
    plot: Annotated[Path | None, plot_option("Draw acceptance against time.")] = None,
    model: ServedModel = None,
    api_key: ApiKey = None,
    timeout: Timeout = 600,
    as_json: AsJson = False,
    output: Output = None,
    **options: Any,
) -> None:
    """Tokens per pass on held-out prompts, while a server learns from streams of others."""
    from bench.core import tasks
    from bench.core.plots import plot_learning
    from bench.serving.client import Client
    from bench.serving.learning import Settings, learning

    streams = tasks.streams(prompts, options["data_field"])
    client = Client(url, model, api_key, timeout)
    with terminal.progress_bars() as progress:
        settings = Settings(minutes, probes, held_out, concurrency, answer_tokens)
        section = learning(client, streams, settings, progress)
    del call.params["api_key"]
    report(call, [section], as_json, output)
    if plot:
        plot_learning(section.rows, list(streams), plot)
