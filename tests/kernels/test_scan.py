import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from kvcache.kernels import attend_chosen, read, scan
from kvcache.kernels.scan import reference_scores
from kvcache.layer import LayerSpec
from kvcache.quantization import planes
from kvcache.sparse.basis import water_fill
from tests import backends
from tests.kernels.test_eviction import FORMATS
from tests.pages import Paged


def store_of(keys):
    """What is not written is 0xFF, which is NaN as a scale."""
    segments = -(-len(keys) // planes.SEGMENT)
    shape = (segments, *keys.shape[1:], planes.RECORD_BYTES)
    store = torch.full(shape, 0xFF, dtype=torch.uint8, device="cpu")
    for index, part in enumerate(keys.split(planes.SEGMENT)):
        planes.put(store, index * planes.SEGMENT_BLOCKS, part)
    return store.pin_memory() if keys.is_cuda else store


@settings(max_examples=40, deadline=None)
@given(
    values=st.lists(st.floats(-6e4, 6e4, width=32), min_size=1, max_size=64),
    depth=st.integers(1, 4),
    block=st.integers(0, planes.SEGMENT_BLOCKS - 1),
)
def test_a_prefix_of_t_planes_is_exactly_the_t_bit_quantizer(values, depth, block):
    keys = torch.tensor((values * 64)[:64]) * torch.linspace(-1, 1, 64)
    store = torch.zeros(1, 1, 1, planes.RECORD_BYTES, dtype=torch.uint8)
    planes.put(store, block, keys[:, None, None])
    step = keys.abs().max().clamp(min=2**-14).half().float() / 2 ** (depth - 1)
    # Scaled as the store does it, since a quotient that underflows loses its sign.
    cells = ((keys * 8 / (step * 2 ** (depth - 1))).floor() / 2 ** (4 - depth)).floor()
    expected = (cells.clamp(-(2 ** (depth - 1)), 2 ** (depth - 1) - 1) + 0.5) * step
    restored = planes.restored(store, torch.tensor([[depth]])).view(-1, 64)
    assert torch.equal(restored[block], expected)
    assert restored.count_nonzero() == 64


@pytest.mark.parametrize("bits", [2, 17, 56, 136, 272])
def test_water_filling_spends_its_bits_where_the_error_is(bits):
    queries, variances = torch.randn(3, 4, 64), (2 * torch.randn(3, 64)).exp()
    depths = water_fill(queries, variances, bits)
    spent = 8 * planes.run_bytes(depths).sum(1) / planes.SEGMENT
    assert ((bits - 1.25 < spent) & (spent <= bits)).all()
    left = queries.square().sum(1) * variances * 0.25 ** depths.float()
    assert (left.where(depths < 4, 0).amax(1) <= (4 * left).where(depths > 0, 1e30).amin(1)).all()


CASES = {
    "one channel": (1, 1, 16, 128, 2, 5),
    "few bits": (2, 3, 48, 1216, 20, 100),
    "all bits, many queries": (1, 7, 80, 576, 340, 64),
    "nearly all tokens": (2, 4, 16, 640, 30, 630),
    "two segments": (1, 2, 16, 8192 + 128, 10, 40),
    "splits": (1, 4, 256, 5 * 8192, 1088, 300),
}


@pytest.mark.parametrize(
    ("heads", "group", "dim", "tokens", "bits", "count"), CASES.values(), ids=CASES
)
def test_the_scan_finds_the_highest_scores(page_backend, heads, group, dim, tokens, bits, count):
    if tokens > 10_000 and backends.is_triton(page_backend) and not backends.HAS_GPU:
        pytest.skip("it is too long for the interpreter")
    sizes = torch.randn(heads, dim).exp()
    keys = (
        torch.randn(tokens, heads, dim)
        * sizes
        * torch.rand(tokens // 64, 1, 1).repeat_interleave(64, 0)
    )
    keys[:4] = keys[-3:, None][0] = 30 * keys[5]
    store, queries = store_of(keys), torch.randn(heads, group, dim)
    depths, scanned = water_fill(queries, sizes**2, bits), range(4, tokens - 3)
    chosen = scan(store, queries, depths, bits, scanned, count).long()

    assert chosen.min() >= scanned.start and chosen.max() < scanned.stop
    assert (chosen.sort().values.diff() > 0).all()
    scores = reference_scores(store, queries, depths)
    best = scores[..., 4 : tokens - 3].topk(count).values
    found = scores.gather(2, chosen).sort(descending=True).values
    assert ((best - found) <= 0.03 * best.abs().amax(2, keepdim=True)).all()
    assert (found >= best[..., -1:] - 1e-3).float().mean() > 0.9


def test_equal_and_rising_scores_still_give_distinct_tokens(native_backend):
    depths, queries = torch.full((1, 16), 4, dtype=torch.uint8), torch.ones(1, 1, 16)
    for keys in (torch.zeros(4096), 1.2 ** (torch.arange(4096) // 64 - 30)):
        store = store_of(keys[:, None, None].expand(-1, 1, 16))
        chosen = scan(store, queries, depths, 68, range(4096), 128)
        assert len(chosen.unique()) == 128
    assert chosen.min() == 4096 - 128


def test_attention_to_chosen_rows(page_backend):
    rows, queries = torch.randn(500, 2, 2, 48), 3 * torch.randn(2, 3, 48)
    chosen = torch.rand(2, 3, 500).topk(77).indices
    mask = torch.zeros(2, 3, 500, dtype=torch.bool).scatter(2, chosen, True)
    expected = F.scaled_dot_product_attention(queries, *rows.permute(2, 1, 0, 3), mask, scale=0.2)
    assert_close(attend_chosen(rows, queries, chosen.int(), 0.2), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("fmt", "dim"), FORMATS.values(), ids=FORMATS)
def test_rows_are_read_from_the_pool_and_the_residual(page_backend, fmt, dim):
    paged = Paged(LayerSpec(2, dim, fmt), 2, 320)
    paged.append([10, 300])
    layer, batch, fresh = paged.layer, paged.batch([0, 0]), 300 - fmt.recent
    positions = torch.stack([torch.randperm(300) for _ in range(2)])
    rows = read(layer, batch.only(1), positions.int(), fresh).split(dim, -1)
    for head, own in enumerate(positions):
        in_residual = (own < fmt.sinks) | (own >= fresh)
        for part, (pool, residual) in enumerate(
            ((layer.keys, layer.residual_keys), (layer.values, layer.residual_values))
        ):
            expected = pool.get(*batch.pool_places(1, head, own))
            if fmt.residual_pages:
                expected[in_residual] = residual.get(
                    *layer.residual_places(int(paged.residuals[1]), head, own[in_residual])
                )
            assert_close(rows[part][:, head], expected)


def test_bad_operands_are_refused(native_backend):
    store, queries = store_of(torch.randn(64, 1, 16)), torch.randn(1, 2, 16)
    depths, ids = (
        torch.ones(1, 16, dtype=torch.uint8),
        torch.tensor([[[0], [64]]], dtype=torch.int32),
    )
    with pytest.raises(ValueError, match="cannot take"):
        scan(store, queries, depths, 20, range(9000), 5)
    with pytest.raises(ValueError, match="depth is out of range"):
        scan(store, queries, depths + 4, 20, range(64), 5)
    with pytest.raises(ValueError, match="not in the store"):
        attend_chosen(torch.zeros(64, 1, 2, 16), queries, ids, 1.0)
    paged = Paged(LayerSpec(1, 16), 1, 64)
    with pytest.raises(ValueError, match="longer than its page table"):
        read(paged.layer, paged.batch([0]), ids.view(1, 2))
