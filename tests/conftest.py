import functools
import os

import pytest
import torch
from filelock import FileLock
from huggingface_hub.constants import HF_HOME

import accel
from accel.config.recipe import Recipe
from accel.io.checkpoint import Checkpoint
from accel.train.offline.run import train_drafter
from quant import native
from tests import backends, tiny
from tests.card import Card
from tests.documents.models import with_random_adapters
from tests.self_drafting import models

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Servers, real models, trained drafters and Triton's interpreter are slow without a mark."""
    for item in items:
        is_served = item.path.parent.name == "serving"
        if (
            is_served
            or {"smol", "trained", "adamtp", "sbd", "card"} & {*item.fixturenames}
            or "triton" in item.name
        ):
            item.add_marker(pytest.mark.slow)
    # Long files go first, so that no worker is left with one at the end.
    items.sort(key=lambda item: item.path.parent.name not in ("tests", "serving", "gpu", "kernels"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def user_cache(tmp_path_factory):
    """The hub's cache follows the same variable, and must stay where it is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("user-cache")))
        yield


@pytest.fixture
def card():
    with Card() as pretended:
        yield pretended


def _in_backend(name):
    with backends.running_in(name):
        yield name


@pytest.fixture(params=[native.REFERENCE, *native.NATIVE_BACKENDS])
def backend(request):
    """Runs the test once on every CPU back end."""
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
def shared_folder(tmp_path_factory):
    """Gives a folder that `make` has written, once for all of xdist's workers."""
    base = tmp_path_factory.getbasetemp()
    root = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def find(name, make):
        with FileLock(root / f"{name}.lock"):
            if not (root / name).exists():
                make(root / name)
        return root / name

    return find


@pytest.fixture(scope="session")
def trained(checkpoint, shared_folder):
    """Gives the folder of a drafter for a tiny model, with changes to a short recipe."""

    def find(name, **changes):
        short = {"steps": 80, "tokens": 3000, "answer_tokens": 48, "vocabulary": 64}
        recipe = Recipe(**short | {"learning_rate": 0.01, "batch": 4} | changes)

        def train(folder):
            with torch.random.fork_rng():
                train_drafter(checkpoint(name), folder, recipe, device="cpu")

        return shared_folder("-".join([name, *(f"{k}{v}" for k, v in changes.items())]), train)

    return find


@pytest.fixture(scope="session")
def deep(shared_folder):
    """The next four are described in `tests.self_drafting.models`."""
    return shared_folder("deep", models.deep)


@pytest.fixture(scope="session")
def routed(deep, shared_folder):
    return shared_folder("routed", lambda folder: models.with_routers(deep, folder))


@pytest.fixture(scope="session")
def adamtp(llama, shared_folder):
    return shared_folder("adamtp", lambda to: models.overfitted(llama, to, "adamtp", 100))


@pytest.fixture(scope="session")
def sbd(llama, shared_folder):
    return shared_folder("sbd", lambda to: models.overfitted(llama, to, "sbd", 300))


@pytest.fixture(scope="session")
def smol():
    try:
        return Checkpoint.find(SMOL)
    except accel.AccelError as error:
        if "could not be fetched" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def smol_int2(smol, shared_folder):
    return shared_folder("smol-int2", lambda to: accel.compress(SMOL, to, kv="int2", device="cpu"))


def widest(picker, chances, rows, overhead):
    return len([*chances])


@pytest.fixture
def verify_everything(monkeypatch):
    """Takes timing out of the tests, and makes even hopeless drafts reach the model."""
    monkeypatch.setattr("drafters.control.calibration.Factor.add", lambda *_: None)
    monkeypatch.setattr("drafters.control.accounts.Account.charge", lambda *_: None)
    monkeypatch.setattr("drafters.control.widths.WidthPicker.pick", widest)


@pytest.fixture(scope="session")
def attuned(llama, shared_folder):
    return shared_folder("attuned", lambda x: with_random_adapters(llama, x, "attuner"))
