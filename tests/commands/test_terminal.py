"""Control characters in names and text are shown, and never sent to the terminal."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

from accel.utils.escapes import printable
from bench.core import results

NAME, SHOWN = "a\x1b]0;b\x07\x9b2J\rc", r"a\x1b]0;b\x07\x9b2J\rc"
PROGRAM = """
import logging, typer
from accel.cli import terminal
from accel.errors import warn

app = terminal.new_app("")

@app.command()
def show(name: str):
    print("print", name)
    typer.echo(f"echo {name}")
    terminal.note(f"note {name}")
    terminal.print_rows([[f"cell {name}"]], f"heading {name}")
    with terminal.progress_bars() as progress:
        progress(f"bar {name}", 1, 1)
    warn(f"warning {name}")
    logging.getLogger("library").warning("log %s", name)
    raise RuntimeError(f"traceback {name}")

terminal.run(app, "show")
"""


def test_every_way_to_a_terminal_is_guarded():
    screen, device = pty.openpty()
    command, env = [sys.executable, "-c", PROGRAM, NAME], os.environ | {"TERM": "xterm"}
    output = b""
    with subprocess.Popen(command, stdout=device, stderr=device, env=env | {"COLUMNS": "200"}):
        os.close(device)
        # Linux ends a terminal's output with an error.
        with suppress(OSError):
            while piece := os.read(screen, 4096):
                output += piece
    os.close(screen)
    text = output.decode()
    for way in ("print", "echo", "note", "cell", "heading", "bar", "warning", "log", "traceback"):
        assert f"{way} {SHOWN}" in text
    assert not any(control in text for control in ("\x1b]", "\x07", "\x9b"))
    assert "\x1b[1m" in text, "the heading has lost its own style"


def test_a_pipe_gets_printed_text_as_it_is():
    done = subprocess.run([sys.executable, "-c", PROGRAM, NAME], capture_output=True)
    assert f"print {NAME}\n" in done.stdout.decode()
    assert f"cell {SHOWN}" in done.stdout.decode()


def test_results_show_the_names_of_tasks_and_models(capsys):
    results.print_sections([results.Section("speed", NAME, [{"task": NAME, f"on {NAME}": 1.0}])])
    assert capsys.readouterr().out.count(SHOWN) == 3


def test_errors_show_names_from_arguments_and_files(run, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"a\x1b[2J": 1}))
    for arguments in (
        ("accel", "inspect", "a\x1b[2J"),
        ("accel", "inspect", tmp_path, "a\x1b[2J"),
        ("accel", "inspect", "--a\x1b[2J"),
        ("accel-bench", "serve", "http://127.0.0.1:1", "--data", tmp_path / "a.jsonl"),
    ):
        result = run(*arguments)
        assert result.code
        assert r"a\x1b[2j" in result.err.lower()


def test_ordinary_text_is_unchanged():
    text = "Café\t日本語 👩‍💻 C:\\data\r\n"
    assert printable(text) == text
