import shutil

import pytest

from tests.exporting.models import llama, pack


@pytest.fixture(scope="session")
def int4(tmp_path_factory):
    return pack(llama(), tmp_path_factory.mktemp("int4"))


@pytest.fixture
def bundle(int4, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(int4, tmp_path / "bundle")
