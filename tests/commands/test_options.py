"""Keywords, flags and help all come from one declaration."""

import inspect
import os
import pydoc
import sys
from pathlib import Path

import numpy as np
import pytest
import typer.main

import accel
from accel.cli.app import app
from accel.compression.stages import CompressOptions
from accel.config.model import LoadOptions
from accel.config.schema import options_of, validate
from accel.config.serve import ServeOptions
from accel.hf.model import runtime_of
from tests.commands.running import in_subprocess

SHARED = "kv kv_transform sinks recent evict keep kv_budget scan scan_bits scan_keys scan_from"
LOAD = f"{SHARED} weight_bits device dtype scan_dir draft shortlist base"
COMPRESS = f"{SHARED} weight_bits device dtype train_tokens head weights embedding data rotations"


@pytest.mark.parametrize(
    ("function", "group", "released"),
    [(accel.load, LoadOptions, LOAD), (accel.compress, CompressOptions, COMPRESS)],
)
def test_every_keyword_shows_in_the_signature_and_in_help(function, group, released):
    assert set(released.split()) <= inspect.signature(function).parameters.keys()
    shown = " ".join(pydoc.plain(pydoc.render_doc(function)).split())
    for name, option in options_of(group).items():
        assert f"{name}: {option.help[:20]}" in shown


@pytest.mark.parametrize(
    ("name", "group"),
    [("generate", LoadOptions), ("compress", CompressOptions), ("serve", ServeOptions)],
)
def test_every_option_is_a_flag_with_the_same_help(name, group):
    flags = {own.opts[0]: own for own in typer.main.get_command(app).commands[name].params}
    for option in options_of(group).values():
        assert flags["--" + option.name.replace("_", "-")].help == option.help


@pytest.mark.slow
def test_a_type_checker_knows_the_keywords(tmp_path):
    pytest.importorskip("mypy")
    calls = ['load("m", kv="int4", keep=0.5)', 'load("m", kep=1)', 'compress("m", "o", head=4)']
    (tmp_path / "use.py").write_text("import accel\n" + "".join(f"accel.{c}\n" for c in calls))
    root = Path(accel.__file__).parents[1]
    check = (sys.executable, "-m", "mypy", tmp_path / "use.py")
    errors = [line for line in in_subprocess(*check, cwd=root).out.splitlines() if "error:" in line]
    assert len(errors) == 2
    assert 'Unexpected keyword argument "kep"' in errors[0] and 'Argument "head"' in errors[1]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            {"sinks": True},
            "sinks must be a whole number of at least 0 and at most 1048576, not True",
        ),
        ({"recent": "8"}, "recent must be a whole number"),
        ({"keep": float("inf")}, "keep must be a number above 0 and at most 1, not inf"),
        ({"base": ["a"]}, "base must be a path"),
        ({"kv": 4}, "kv must be text, not 4"),
        ({"draft": ["lookup"]}, "draft must be text"),
        ({"weight_bits": 5}, "weight_bits must be 2, 4, 6 or 8, not 5"),
        ({"scan": "hga"}, "unknown scan 'hga'; choose from fathom, none"),
    ],
)
def test_a_bad_value_gets_one_line_with_what_is_allowed(given, message):
    with pytest.raises(accel.AccelError) as refusal:
        accel.load("./absent", **given)
    assert str(refusal.value).startswith(message)


def test_numpys_numbers_are_numbers(llama):
    model = accel.load(llama, evict="window", sinks=np.int64(2), keep=np.float32(0.5))
    settings = runtime_of(model).parts.eviction.settings
    assert (type(settings.sinks), settings.sinks, settings.keep) == (int, 2, 0.5)


def test_an_unknown_keyword_is_a_type_error_and_none_is_no_choice():
    with pytest.raises(TypeError, match="unexpected keyword argument 'head'"):
        accel.load("./absent", head="archead")
    assert validate(LoadOptions, {"kv": None, "keep": 1}) == {"keep": 1.0}


def test_a_path_is_a_folder_even_with_the_name_of_a_method():
    assert validate(LoadOptions, {"draft": Path("lookup")}) == {"draft": os.path.abspath("lookup")}
