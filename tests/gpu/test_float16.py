"""A float16 model on the pretended GPU, beside its float32 result on the CPU."""

import pytest
import torch

import accel
from tests import tiny, zoo
from tests.card import Card
from tests.tiny import error

pytestmark = pytest.mark.slow

SMALL = {"num_hidden_layers": 1, "num_key_value_heads": 1, "num_attention_heads": 2}


def run(model, ids, ends):
    """The logits after each of two prefills and a step, and the bytes that the cache holds."""
    cache, ids = accel.new_cache(model), ids.to(model.device)
    first, second, step = ids.tensor_split(ends, 1)
    outs = [tiny.prefill(model, part, cache) for part in (first, second)]
    outs.append(tiny.forward(model, step, cache))
    return torch.cat([out[:, -1] for out in outs]).float().cpu(), cache.store


@pytest.mark.parametrize(
    "options", [{}, {"evict": "window", "kv_budget": 64, "recent": 16}], ids=str
)
def test_its_exact_cache_takes_half_the_bytes(tmp_path, options):
    folder, ids = tiny.save(tiny.model(**SMALL).half(), tmp_path), tiny.ids(1, 241)
    expected, wide = run(accel.load(folder, device="cpu", **options), ids, [200, 240])
    with Card():
        logits, store = run(accel.load(folder, cuda_graphs=False, **options), ids, [200, 240])
        assert store.specs[0].format.keys.dtype is torch.float16
        assert 2 * store.layers[0].nbytes == wide.layers[0].nbytes
    assert error(logits, expected) < 0.01


@pytest.mark.filterwarnings("ignore:the CPU scans and fetches")
def test_its_scanned_rows_go_to_the_host_in_float16(tmp_path):
    folder, ids = tiny.save(tiny.model(**SMALL).half(), tmp_path), tiny.ids(1, 181)
    options = {"scan": "fathom", "scan_keys": 128, "scan_from": 150}
    expected, wide = run(accel.load(folder, device="cpu", **options), ids, [140, 180])
    with Card():
        logits, store = run(accel.load(folder, cuda_graphs=False, **options), ids, [140, 180])
    rows, wide_rows = (x.offloaded[0].rows(0, 181) for x in (store, wide))
    assert rows.dtype is torch.float16 and error(rows.float(), wide_rows) < 0.01
    assert error(logits, expected) < 0.03


def test_a_latents_own_tokens_go_to_flash_attention():
    ids = tiny.ids(1, 51)
    expected, _ = run(accel.load(zoo.model("deepseek_v3")), ids, [10, 50])
    with Card() as card:
        model = accel.load(zoo.model("deepseek_v3").half().cuda(), cuda_graphs=False)
        with card.counting() as counts:
            logits, store = run(model, ids, [10, 50])
    layers = len(store.specs)
    assert counts.operators.count("_flash_attention_forward") == 2 * layers
    assert counts.launches.count("attend_in_splits") == 2 * layers
    assert error(logits, expected) < 0.02
