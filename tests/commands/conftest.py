import functools

import pytest
import transformers

from tests.commands.running import in_process


@pytest.fixture
def run(capsys):
    # A real process turns these off before it imports transformers.
    transformers.logging.disable_progress_bar()
    return functools.partial(in_process, capsys)
