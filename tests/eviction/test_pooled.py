"""Eviction in a server's pool, without a server."""

import pytest
import torch

from kvcache.eviction.policies import POLICIES
from kvcache.eviction.pooled import PoolEvictor, in_whole_pages
from kvcache.eviction.rule import Rule
from kvcache.eviction.store import EvictingStore
from kvcache.kernels import write_and_attend
from kvcache.layer import LayerSpec
from kvcache.pool.capacity import Capacity
from kvcache.pool.shared import SharedPool
from tests import tiny
from tests.pages import buffers

CPU = torch.device("cpu")
PAGES, TOKENS, BLOCK, ROW = 12, 1280, 16, 1


@pytest.mark.parametrize("policy", ["window", "key-norm", "snapkv"])
@pytest.mark.parametrize("share", [{"keep": 0.25}, {"budget": 256}], ids=["keep", "budget"])
def test_it_attends_as_the_store_does_and_loses_no_page(policy, share):
    """With `keep`, the budget grows by a page now and then, and that eviction drops nothing."""
    specs, rule = [LayerSpec(2, 32)], in_whole_pages(Rule(4, 100, **share))
    store = EvictingStore(specs, CPU, POLICIES[policy](), rule, 4)
    pool = SharedPool(specs, Capacity(PAGES, 1, 0), TOKENS // 64, CPU, has_gaps=True)
    for data in buffers(pool.layers[0]):
        data.fill_(0xFF)
    evictor = PoolEvictor(pool, POLICIES[policy](), rule, 4, 2)
    evictor.admit(ROW)
    slots, free = torch.zeros(2, TOKENS, dtype=torch.int32), list(range(1, PAGES + 1))

    for length in range(0, TOKENS, BLOCK):
        if (freed := evictor.free_pages(ROW, length, slots)) is not None:
            free += freed.tolist()
        if length % 64 == 0:
            slots[ROW, length : length + 64] = 64 * free.pop(0) + torch.arange(64)
        held = [page for page in (slots[ROW, ::64] // 64).tolist() if page]
        assert sorted(held + free) == list(range(1, PAGES + 1))

        rows = [torch.randn(BLOCK, heads, 32) for heads in (4, 2, 2)]
        store.begin([BLOCK], "decode")
        evictor.begin([BLOCK], "decode")
        for buffer in (store.score_buffer, evictor.buffer):
            buffer.add(0, torch.zeros(BLOCK, 8), *rows, 0.2)
        batch = pool.batch(slots, *torch.tensor([[ROW], [length], [BLOCK]]), BLOCK)
        served = write_and_attend(pool.layers[0], batch, "decode", *rows, 0.2)
        assert tiny.error(served, store.attend(0, *rows, 0.2)) < 1e-5
        store.commit()
        evictor.commit([ROW], [BLOCK])
    assert evictor.evicted(ROW) == TOKENS - store.held.max() > TOKENS // 2
