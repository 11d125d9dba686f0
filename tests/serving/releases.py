"""Makes the installed SGLang pass for another release."""

import os

VERSION = "1.0.2"


def as_untested(folder, env):
    """`folder` must be on the environment's path, where its metadata hides the real one."""
    assert str(folder) in env["PYTHONPATH"].split(os.pathsep)
    described = folder / f"sglang-{VERSION}.dist-info"
    described.mkdir()
    (described / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: sglang\nVersion: {VERSION}\n"
    )
    return env


def register():
    """As a plugin, it is a release whose decoding has wrong positions under the same names."""
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch

    stock = ForwardBatch.init_new

    def init_new(*args, **kwargs):
        batch = stock(*args, **kwargs)
        if batch.forward_mode.is_decode():
            batch.positions = batch.positions * 0
        return batch

    ForwardBatch.init_new = init_new
