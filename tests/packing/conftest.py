import functools
import warnings

import pytest

import accel


@pytest.fixture(scope="session")
def packed(checkpoint, tmp_path_factory):
    """Gives the folder of a tiny model, packed with these options."""

    @functools.cache
    def make(name="llama", **options):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* ruins this model")
            return accel.compress(
                checkpoint(name), tmp_path_factory.mktemp("packed") / name, **options
            )

    return make
