"""The scan's time on synthetic keys, at Qwen3-8B's shape."""

import itertools
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import cast

import torch

from accel.errors import AccelError
from accel.utils.progress import Progress
from bench.core import timing
from bench.core.results import Row, Section
from bench.kernels import operators
from bench.scan import plans
from kvcache import kernels
from kvcache.layer import LayerSpec
from kvcache.quantization import planes
from kvcache.sparse.basis import water_fill
from kvcache.sparse.index import SINKS, Scan
from kvcache.sparse.memory import HostMemory, NoRoomError
from kvcache.sparse.methods.fathom import Fathom
from kvcache.sparse.store import ScanningStore
from kvcache.store import KVStore
from quant.kernels.checksum import checksum

CPU = torch.device("cpu")
# Channels' sizes are log-normal, so that 56 bits go to about 35 channels. The paper has 30 to 34.
SPREAD = 0.55
COMPARED_BITS = 136
# Dense float32 pages would double the memory that the run needs.
MAX_EXACT_TOKENS = 1 << 17
FULL, DENSE = "full 4-bit", "dense int4"


class Synthetic:
    """Gaussian rows and queries. `sizes` `[2, heads, dim]` scale the keys and the queries."""

    def __init__(self) -> None:
        self.spec = LayerSpec(operators.KV_HEADS, operators.HEAD_DIM)
        self.sizes = (SPREAD * torch.randn(2, self.spec.heads, self.spec.dim)).exp()

    def rows(self, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = torch.randn(2, count, *self.sizes.shape[1:])
        return keys.mul_(self.sizes[0]), values

    def queries(self) -> torch.Tensor:
        """`[heads, group, dim]`."""
        return torch.randn(self.spec.heads, operators.GROUP, self.spec.dim) * self.sizes[1, :, None]


def scan_speed(
    contexts: Sequence[int], bits: Sequence[int], keys: int, rounds: int, progress: Progress
) -> list[Section]:
    scans: list[Row] = []
    steps: list[Row] = []
    for tokens in contexts:
        try:
            scan_rows, step_rows = _measure(tokens, bits, keys, rounds, progress)
        except NoRoomError as error:
            raise AccelError(f"--context {tokens} does not fit: {error}") from error
        scans += [{"tokens": tokens} | row for row in scan_rows]
        steps += [{"tokens": tokens} | row for row in step_rows]
    shape = f"synthetic keys at Qwen3-8B's shape, {keys} attended"
    return [
        Section("scan_speed", f"One layer's plan, scan and top-k: {shape}", scans),
        Section("scan_steps", f"One layer's write and attention at {bits[0]} bits: {shape}", steps),
    ]


def _measure(
    tokens: int, bits: Sequence[int], keys: int, rounds: int, progress: Progress
) -> tuple[list[Row], list[Row]]:
    data = Synthetic()
    # Enough layers that none is still in the CPU's cache when its turn comes again.
    layers = -(-operators.COLD_BYTES // (tokens * data.spec.page_bytes // planes.BLOCK // 4))
    scan = Scan(Fathom, bits[0], keys, keys, tokens, [None] * layers, True, HostMemory())
    scan.memory.check_room(int(1.5 * layers * tokens * data.spec.page_bytes / planes.BLOCK))
    exact = [data.spec] * layers
    packed = [LayerSpec(data.spec.heads, data.spec.dim, operators.format_of("int4"))] * layers
    offloaded = ScanningStore(exact, CPU, scan)
    stores: dict[str, KVStore] = {
        "Fathom, exact rows": offloaded,
        "Fathom, int4 pages": ScanningStore(packed, CPU, scan),
        DENSE: KVStore(packed, CPU),
        **({"dense exact": KVStore(exact, CPU)} if tokens <= MAX_EXACT_TOKENS else {}),
    }
    appending = _fill(stores, data, tokens, progress)
    contenders = {name: partial(_step, store, data) for name, store in stores.items()}
    seconds = timing.interleave(contenders, rounds, "Steps", progress)
    steps: list[Row] = [
        {
            "attention": name,
            "milliseconds": timing.spread([1e3 * s / layers for s in times]),
            "speed_over_dense_int4": timing.ratio(seconds[DENSE], times),
            "held_bytes": stores[name].nbytes // layers,
            "append_microseconds": 1e6 * appending[name] / layers / tokens,
        }
        for name, times in seconds.items()
    ]
    indexes = cast(list[Fathom], list(offloaded.scanner.indexes[0].values()))
    return _scans(indexes, data, bits, keys, rounds, progress), steps


def _fill(
    stores: dict[str, KVStore], data: Synthetic, tokens: int, progress: Progress
) -> dict[str, float]:
    """Writes the rows and their planes without attending, and returns each store's seconds."""
    seconds = dict.fromkeys(stores, 0.0)
    for name, store in stores.items():
        if "exact rows" not in name:
            store.preallocate([tokens + 1])
    for start in range(0, tokens, planes.SEGMENT):
        rows = data.rows(min(planes.SEGMENT, tokens - start))
        for name, store in stores.items():
            started = time.perf_counter()
            store.begin([len(rows[0])], "prefill")
            for layer in range(len(store.specs)):
                store.write(layer, *rows)
            store.commit()
            seconds[name] += time.perf_counter() - started
        progress(f"Writing {tokens:,} tokens", start + len(rows[0]), tokens)
    return seconds


def _step(store: KVStore, data: Synthetic) -> None:
    """One decode step. It is never committed, so the context keeps its length."""
    store.begin([1], "decode")
    queries, (keys, values) = data.queries().flatten(0, 1)[None], data.rows(1)
    for layer in range(len(store.specs)):
        store.attend(layer, queries, keys, values, data.spec.dim**-0.5)


def _scans(
    indexes: Sequence[Fathom],
    data: Synthetic,
    bits: Sequence[int],
    keys: int,
    rounds: int,
    progress: Progress,
) -> list[Row]:
    variances, tokens = data.sizes[0] ** 2, range(SINKS, indexes[0].length)
    compared = f"SparQ, {COMPARED_BITS} bits"
    methods: dict[str, tuple[plans.Plan, float]] = {
        **{f"Fathom, {n} bits": (water_fill, n) for n in bits},
        **{f"SparQ, {n} bits": (plans.sparq, n) for n in bits},
        compared: (plans.sparq, COMPARED_BITS),
        FULL: (plans.loki, data.spec.dim * plans.CHANNEL_BITS),
    }

    def run(plan: plans.Plan, budget: float) -> None:
        queries = data.queries()
        for index in indexes:
            depths = plan(queries, variances, budget)
            kernels.scan(index.store, queries, depths, budget, tokens, min(keys, len(tokens)))

    def read(share: float, places: Iterator[int]) -> None:
        for index in indexes:
            whole = index.store.flatten()
            size = int(len(whole) * share * index.length / planes.SEGMENT / len(index.store))
            size -= size % 256
            checksum(whole[next(places) % (len(whole) // size) * size :][:size])

    depths = {name: plan(data.queries(), variances, n) for name, (plan, n) in methods.items()}
    read_bits = {name: plans.bits_read(depths[name]) for name in methods}
    contenders = {name: partial(run, plan, budget) for name, (plan, budget) in methods.items()}
    for name, bits_read in read_bits.items():
        contenders[f"read {name}"] = partial(read, bits_read / read_bits[FULL], itertools.count())
    seconds = timing.interleave(contenders, rounds, "Scans", progress)
    return [
        {
            "scan": name,
            "bits_read": read_bits[name],
            "channels": float((depths[name] > 0).sum()) / data.spec.heads,
            "milliseconds": timing.spread([1e3 * s / len(indexes) for s in seconds[name]]),
            f"speed_over_{COMPARED_BITS}_bits": timing.ratio(seconds[compared], seconds[name]),
            "speed_over_full": timing.ratio(seconds[FULL], seconds[name]),
            "time_over_reading": timing.ratio(seconds[name], seconds[f"read {name}"]),
        }
        for name in methods
    ]
