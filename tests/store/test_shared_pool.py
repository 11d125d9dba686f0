"""The pool that a server uses, without a server."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from accel.config.kv import KVSettings
from accel.probe.anatomy import anatomy_of
from accel.probe.model_spec import AttentionSpec, ModelSpec
from accel.runtime import kv_specs
from accel.sglang.attention import PoolAttention
from accel.sglang.rows import Rows, Use
from kvcache.kernels import write_and_attend
from kvcache.layer import LayerSpec
from kvcache.pool.capacity import RESIDUAL_SHARE, Capacity, Sizer, Windows
from kvcache.pool.shared import SharedPool
from kvcache.store import KVStore
from tests.pages import buffers, random_transform

CPU = torch.device("cpu")
SMOL = ModelSpec("llama", 8192, (AttentionSpec(9, 3, 64),) * 30)


def specs_of(kv, model_spec=SMOL, **options):
    return kv_specs.exact_specs(
        model_spec, kv_specs.format_for(KVSettings.resolve({"kv": kv, **options}))
    )


@pytest.mark.parametrize("kv", ["exact", "int8", "k4v2", "kv4-rl"])
@pytest.mark.parametrize("keeps_prefixes", [True, False])
def test_the_pool_fills_its_budget_and_residuals_take_their_share(kv, keeps_prefixes):
    specs, budget = specs_of(kv), 10**9
    sizer = Sizer(specs, 129, keeps_prefixes)
    capacity = sizer.fit(budget, None, range(1, 2049))
    pool = SharedPool(specs, capacity, 129, CPU)
    assert 0.995 * budget < pool.nbytes == sizer.held_bytes(capacity) <= budget
    residuals = sum(
        layer.residual_keys.data.nbytes + layer.residual_values.data.nbytes for layer in pool.layers
    )
    assert kv == "exact" or RESIDUAL_SHARE - 0.005 < residuals / pool.nbytes <= RESIDUAL_SHARE


def test_a_token_limit_bounds_the_residuals_too_and_a_chosen_number_is_kept():
    sizer = Sizer(specs_of("int4"), 129, True)
    limited = sizer.fit(10**10, 1000, range(1, 2049))
    assert limited.pages == 1000
    assert sizer.residual_bytes(limited) <= RESIDUAL_SHARE * sizer.held_bytes(limited)
    assert sizer.fit(10**9, None, range(200, 201)).requests == 200
    assert sizer.fit(10**9, None, range(300, 301)).pages == 0


@pytest.mark.parametrize(("kv", "gain"), [("int4", 3.1), ("int2", 5)])
def test_requests_of_4000_tokens_fit_as_promised(kv, gain):
    sizer, budget = Sizer(specs_of(kv), 129, True), 4 * 10**9
    requests = max(
        n for n in range(1, 300) if sizer.fit(budget, None, range(n, n + 1)).pages >= 63 * n
    )
    assert requests * SMOL.bfloat16_bytes(4000) >= gain * budget


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        "gemma3_text",
        "gemma4_text",
        "gpt_oss",
        "olmo2",
        "phi3",
        "smollm3",
        "qwen3_5_text",
        "deepseek_v3",
    ],
)
def test_int4_holds_three_times_bfloat16s_tokens_in_full_attention_layers(kind):
    """At the family's real sizes, with residual windows, sinks and tables. `-s` shows the gain."""
    whole = anatomy_of(transformers.AutoConfig.for_model(kind)).spec
    full = replace(whole, layers=[x for x in whole.layers if not x.window], state_bytes=0)
    budget, sizer = 20 * 10**9, Sizer(specs_of("int4", full), whole.context // 64, True)
    gain = full.bfloat16_bytes(sizer.fit(budget, None, range(1, 2049)).tokens) / budget
    print(f"{kind}: {gain:.2f}")  # noqa: T201
    assert gain >= 3


MIXED = ModelSpec(
    "mixed",
    8192,
    (
        AttentionSpec(4, 2, 32, window=100),
        AttentionSpec(4, 1, 64),
        AttentionSpec(4, 2, 32, window=100),
        AttentionSpec(4, 2, 48, value_dim=32),
        AttentionSpec(4, 1, 48, is_latent=True),
    ),
)


@pytest.mark.parametrize("share", [None, 0.5])
def test_layers_of_several_shapes_and_window_pages_are_counted(share):
    specs, budget, windows = specs_of("int4", MIXED), 10**8, Windows({0, 2}, 4, 9, share)
    sizer = Sizer(specs, 129, True, windows=windows)
    capacity = sizer.fit(budget, None, range(1, 2049))
    pool = SharedPool(specs, capacity, 129, CPU, windowed=windows.layers)
    assert 0.995 * budget < pool.nbytes == sizer.held_bytes(capacity) <= budget
    assert 4 * capacity.requests + 9 <= capacity.window_pages <= capacity.pages / 2
    assert not share or capacity.window_pages == capacity.pages // 2


def test_window_layers_decode_in_pages_that_are_freed_behind_them():
    specs = specs_of("int4", MIXED, recent=8)
    pool = SharedPool(specs, Capacity(8, 1, 0, window_pages=3), 8, CPU, windowed={0, 2})
    store, slots = KVStore(specs, CPU), torch.zeros(2, 512, dtype=torch.int32)
    slots[1] = 64 + torch.arange(512)
    pool.window_slots = torch.zeros(9 * 64, dtype=torch.long)
    for length in range(0, 512, 16):
        # The page three before this one has left the window, and its window page is taken again.
        page = 1 + length // 64
        pool.window_slots[64 * max(0, page - 3)] = 0
        pool.window_slots[64 * page] = 64 * (1 + page % 3)
        batches = pool.batches(slots, *torch.tensor([[1], [length], [16]]), 16)
        store.begin([16], "decode")
        for index, (layer, batch) in enumerate(zip(pool.layers, batches, strict=True)):
            spec = layer.spec
            shapes = ((4, spec.dim), (spec.heads, spec.dim), (spec.heads, spec.value_dim))
            rows = [torch.randn(16, *shape) for shape in shapes]
            served = write_and_attend(layer, batch, "decode", *rows, 0.2)
            torch.testing.assert_close(served, store.attend(index, *rows, 0.2))
        store.commit()


@pytest.mark.parametrize(("kv", "sinks"), [("int2", 4), ("kv4-rl", 16), ("int4", 70)])
def test_a_request_on_a_cached_prefix_reads_what_the_store_would(backend, kv, sinks):
    shape = specs_of(kv, sinks=sinks, recent=8)[0].format
    specs = [LayerSpec(2, 32, shape, random_transform(2, 32)) for _ in range(2)]
    pool, store = SharedPool(specs, Capacity(8, 3, 2), 4, CPU), KVStore(specs, CPU)
    for data in (data for layer in pool.layers for data in buffers(layer)):
        data.fill_(0xFF)
    pages = torch.tensor([[0, 0, 0, 0], [5, 2, 0, 0], [0, 0, 0, 0], [5, 2, 7, 0]])
    slots = (64 * pages[..., None] + torch.arange(64)).flatten(1).int()
    addresses = set()

    def step(row, length, count, mode):
        batch = pool.batch(slots, *torch.tensor([[row], [length], [count]]), count)
        addresses.add(
            tuple(part.data_ptr() for part in vars(batch).values() if torch.is_tensor(part))
        )
        store.begin([count], mode)
        for index, layer in enumerate(pool.layers):
            rows = torch.randn(3, count, 2, 32)
            served = write_and_attend(layer, batch, mode, *rows, 0.2)
            assert torch.equal(served, store.attend(index, *rows, 0.2))
        store.commit()

    pool.admit(1, 0, "start")
    step(1, 0, 128, "prefill")
    pool.sinks.save("start", 1)
    pool.sinks.save("another", 2)
    pool.admit(3, 128, "start")
    store._residual_starts = [128]
    step(3, 128, 5, "prefill")
    step(3, 133, 4, "decode")
    assert len(addresses) == 1

    pool.sinks.save("a third", 2)
    assert "start" in pool.sinks
    assert "another" not in pool.sinks


class Allocations(TorchDispatchMode):
    def __init__(self, tensors):
        super().__init__()
        self.tensors = tensors

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.tensors.append(result := function(*args, **kwargs or {}))
        return result


def test_a_memory_saver_may_discard_all_that_lies_in_its_region():
    specs = [LayerSpec(2, 32, specs_of("int4")[0].format, random_transform(2, 32))] * 2
    discardable, rows = [], torch.randn(3, 100, 2, 32)
    saving = SharedPool(specs, Capacity(8, 3, 2), 4, CPU, False, lambda: Allocations(discardable))
    held = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in discardable}
    assert sum(storage.nbytes() for storage in held.values()) > 0.99 * saving.nbytes
    for storage in held.values():
        storage.fill_(0)

    def outputs(pool):
        slots, found = (64 + torch.arange(256)).repeat(4, 1).int(), []
        pool.admit(1, 0, "start")
        for length, count, mode in ((0, 96, "prefill"), (96, 4, "decode")):
            batch = pool.batch(slots, *torch.tensor([[1], [length], [count]]), count)
            new = rows[:, length : length + count].contiguous()
            found += [write_and_attend(layer, batch, mode, *new, 0.2) for layer in pool.layers]
        pool.sinks.save("start", 1)
        return torch.cat(found), pool._groups[0]._sink_pages, batch.table

    assert all(
        map(torch.equal, outputs(saving), outputs(SharedPool(specs, Capacity(8, 3, 2), 4, CPU)))
    )


def test_a_prefill_may_cross_the_chunks_of_a_window():
    """Two requests, in two passes each, against attention over each whole text."""
    spec, slots = (
        LayerSpec(2, 32, window=24, is_chunked=True),
        torch.zeros(3, 128, dtype=torch.int32),
    )
    slots[1:] = 64 + torch.arange(256).view(2, 128)
    attention = PoolAttention(SharedPool([spec], Capacity(4, 2, 0), 2, CPU), slots, {})
    texts, found = [torch.randn(3, length, 2, 32) for length in (100, 31)], [[], []]
    for starts, ends in (((0, 0), (61, 5)), ((61, 5), (100, 31))):
        counts = [end - start for start, end in zip(starts, ends, strict=True)]
        attention.begin_step("prefill", [1, 2], starts, counts)
        q, k, v = torch.cat([x[:, a:b] for x, a, b in zip(texts, starts, ends, strict=True)], 1)
        outs = attention.attend(Use(0), Rows(q, (k, v), None), 0.2).split(counts)
        found = [[*own, out] for own, out in zip(found, outs, strict=True)]
    for text, own in zip(texts, found, strict=True):
        at = torch.arange(text.shape[1])
        mask = (at <= at[:, None]) & (at // 24 == at[:, None] // 24)
        expected = F.scaled_dot_product_attention(*text.transpose(1, 2), mask, scale=0.2)
        torch.testing.assert_close(torch.cat(own), expected.transpose(0, 1))


def test_a_policy_gets_attentions_input_as_floats_though_fp8_has_quantized_it():
    attention, hidden = PoolAttention(None, None, {}), torch.randn(5, 64)
    scale = hidden.abs().amax()[None] / 448
    given = ((hidden / scale).to(torch.float8_e4m3fn), scale, torch.bfloat16)
    attention.keep_input(None, (), {"hidden_states": given})
    torch.testing.assert_close(attention._inputs[0], hidden, rtol=2**-4, atol=1e-4)


def test_filling_the_tables_reads_nothing_back_to_the_host():
    """A meta tensor has no values, so any read would raise."""
    meta = torch.device("meta")
    pool = SharedPool(specs_of("int4"), Capacity(8, 3, 2), 4, meta)
    pool.sinks.save("start", 1)
    pool.admit(2, 64, "start")
    numbers = torch.empty(3, 2, dtype=torch.int64, device=meta)
    batch = pool.batch(torch.empty(4, 250, dtype=torch.int32, device=meta), *numbers, 1)
    assert batch.table.shape == (2, 3, 4)
