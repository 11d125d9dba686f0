import functools
import os

import pytest
import torch
from filelock import FileLock

import accel
from accel.checkpoint import Checkpoint
from accel.training.recipe import Recipe
from accel.training.run import train_drafter
from quant import native
from tests import forms, tiny

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def _in_form(name):
    with forms.running_in(name):
        yield name


@pytest.fixture(params=[native.REFERENCE, *native.NATIVE_FORMS])
def form(request):
    """Runs the test once in every form of the CPU's kernels."""
    yield from _in_form(request.param)


@pytest.fixture(params=native.NATIVE_FORMS)
def native_form(request):
    yield from _in_form(request.param)


@pytest.fixture(params=[native.REFERENCE, *native.NATIVE_FORMS, forms.TRITON])
def page_form(request):
    """As `form`, for the operators on pages, which also have Triton forms."""
    yield from _in_form(request.param)


@pytest.fixture(params=forms.FAST_FORMS)
def fast_form(request):
    yield from _in_form(request.param)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a tiny random model, by its name in `tiny.CONFIGS`."""

    @functools.cache
    def make(name="llama", seed=0):
        return tiny.save(tiny.model(name, seed), tmp_path_factory.mktemp(name))

    return make


@pytest.fixture(scope="session")
def llama(checkpoint):
    return checkpoint("llama")


@pytest.fixture(scope="session")
def trained(checkpoint, tmp_path_factory):
    """Gives the folder of a drafter for a tiny model, with changes to a short recipe."""

    @functools.cache
    def make(name, **changes):
        short = {"steps": 80, "tokens": 3000, "answer_tokens": 48, "vocabulary": 64}
        recipe = Recipe(**short | {"learning_rate": 0.01, "batch": 4} | changes)
        folder = tmp_path_factory.mktemp("drafter") / name
        with torch.random.fork_rng():
            train_drafter(checkpoint(name), folder, recipe, device="cpu")
        return folder

    return make


@pytest.fixture(scope="session")
def smol():
    try:
        return Checkpoint.find(SMOL)
    except accel.AccelError as error:
        if "could not be fetched" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def smol_int2(smol, tmp_path_factory):
    """Calibrating takes a minute, so xdist's workers share the bundle."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "smol-int2"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            accel.compress(SMOL, folder, kv="int2", device="cpu")
    return folder
