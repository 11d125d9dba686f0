import functools
import os

import pytest
import torch
from filelock import FileLock

import accel
from accel.config.recipe import Recipe
from accel.io.checkpoint import Checkpoint
from accel.train.offline.run import train_drafter
from quant import native
from tests import backends, tiny

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def _in_backend(name):
    with backends.running_in(name):
        yield name


@pytest.fixture(params=[native.REFERENCE, *native.NATIVE_BACKENDS])
def backend(request):
    """Runs the test once in every form of the CPU's kernels."""
    yield from _in_backend(request.param)


@pytest.fixture(params=native.NATIVE_BACKENDS)
def native_backend(request):
    yield from _in_backend(request.param)


@pytest.fixture(params=[native.REFERENCE, *native.NATIVE_BACKENDS, backends.TRITON])
def page_backend(request):
    """As `backend`, for the operators on pages, which also have Triton back ends."""
    yield from _in_backend(request.param)


@pytest.fixture(params=backends.FAST_BACKENDS)
def fast_backend(request):
    yield from _in_backend(request.param)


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
