import pytest

from tests.self_drafting import models


@pytest.fixture(scope="session")
def deep(shared_folder):
    return shared_folder("deep", models.deep)


@pytest.fixture(scope="session")
def routed(deep, shared_folder):
    return shared_folder("routed", lambda folder: models.with_routers(deep, folder))


@pytest.fixture(scope="session")
def heads(llama, shared_folder):
    return shared_folder("adamtp", lambda to: models.overfitted(llama, to, "adamtp", 100))


@pytest.fixture(scope="session")
def masks(llama, shared_folder):
    return shared_folder("sbd", lambda to: models.overfitted(llama, to, "sbd", 300))
