"""A real SGLang server with `--device cuda`, on the pretended GPU of `tests.card`.

    with card.serving(model_folder, "--kv int4", tmp_path) as server:
        with server.passes() as passes:
            server.generate(ids, 8)
        assert all(x.replays and not x.syncs for x in passes if x.mode == "DECODE")

SGLang takes its CUDA branches throughout: the overlap scheduler, its Triton kernels, and graphs.
A sync or a host copy in a capture ends the server. Its compiled kernels are those of
`bench.gpu.server.stand_ins`. There is one rank, and streams run in order.
"""

import contextlib
import json
from types import SimpleNamespace

from tests.serving import servers

PASSES = "ACCEL_CARD_PASSES"
# The interpreter is slow, and gets bfloat16 wrong. A test's own flags come later, and win.
FLAGS = (
    "--device cuda --dtype float16 --max-total-tokens 2048 --max-running-requests 4 "
    "--context-length 512 --cuda-graph-bs-decode 1 4 --cuda-graph-bs-prefill 32 128 "
    "--sampling-backend pytorch --grammar-backend none "
    "--skip-server-warmup --sleep-on-idle"
)
_SITE = """
import sys

class Starter:
    def find_spec(self, name, *unused):
        if name == "sglang":
            sys.meta_path.remove(self)
            from tests.serving import card_process
            card_process.start()

sys.meta_path.insert(0, Starter())
"""


def environment(folder, env=None):
    """Each Python process that imports SGLang in it gets the pretended GPU first."""
    (folder / "sitecustomize.py").write_text(_SITE)
    (folder / "passes.jsonl").touch()
    env = servers.with_plugin(folder, "forking_plugin", env)
    return env | {"CUDA_VISIBLE_DEVICES": "0", PASSES: str(folder / "passes.jsonl")}


@contextlib.contextmanager
def serving(model, flags, folder, env=None, command=servers.ACCEL_SERVE):
    """As `servers.running`. A server without our pool needs `--attention-backend triton`."""
    flags = f"{FLAGS} {flags}"
    with servers.running((*command, model), flags, folder, environment(folder, env)) as server:
        # Without a warm-up, the server says that it is ready before it listens.
        servers.wait_until(lambda: "Uvicorn running" in server.log, 60)
        server.passes = lambda: _passes(server, folder / "passes.jsonl")
        yield server


@contextlib.contextmanager
def _passes(server, path):
    """Yields a list, filled in at the block's end, with the events of each batch that ran.

    An item has the `mode`, `requests`, and the lists of `Card.counting`. Syncs and copies are named
    with the line that caused them. The block's end empties the prefix cache.
    """
    first, found = len(path.read_text().splitlines()), []
    yield found
    server.flush()
    found += [SimpleNamespace(**json.loads(x)) for x in path.read_text().splitlines()[first:]]
