import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from kvcache.layer import LayerSpec
from kvcache.quantization.codecs import Codec, Format
from kvcache.store import KVStore, held_bytes
from tests.pages import buffers, dense_attention
from tests.tiny import error

CPU, HEADS, DIM, SCALE = torch.device("cpu"), 2, 16, 0.25
INT2 = Format(Codec(2), Codec(2), sinks=2, recent=4)


def new_store(storage, *windows):
    return KVStore([LayerSpec(HEADS, DIM, storage, window=w) for w in windows or [None]], CPU)


def tokens(count):
    """Queries, keys and values."""
    return torch.randn(3, count, HEADS, DIM)


def feed(store, rows, mode="decode"):
    """Appends one `tokens` to each sequence. Returns `[layer][sequence]` outputs."""
    counts = [row.shape[1] for row in rows]
    store.begin(counts, mode)
    joined = torch.cat(rows, 1)
    outs = [store.attend(n, *joined, SCALE).split(counts) for n in range(len(store.layers))]
    store.commit()
    return outs


def filled(rows, storage=INT2):
    store = new_store(storage)
    feed(store, rows, "prefill")
    return store


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_any_run_of_operations_matches_a_dense_cache(data):
    windows = (None, 40)
    store, history = new_store(Format(), *windows), [tokens(0), tokens(0)]
    for step in range(10):
        actions = ["prefill", "decode", "truncate", "select"][: 4 if step else 2]
        action = data.draw(st.sampled_from(actions))
        if action == "select":
            order = data.draw(st.lists(st.integers(0, len(history) - 1), min_size=1, max_size=4))
            store.select(order)
            history = [history[index] for index in order]
        elif action == "truncate":
            lengths = [max(0, row.shape[1] - data.draw(st.integers(0, 70))) for row in history]
            try:
                store.truncate(lengths)
            except ValueError as refusal:
                assert "sliding-window" in str(refusal)
                continue
            history = [row[:, :length] for row, length in zip(history, lengths, strict=True)]
        else:
            longest = 32 if action == "decode" else 150
            new = [tokens(data.draw(st.integers(0, longest))) for _ in history]
            history = [torch.cat(pair, 1) for pair in zip(history, new, strict=True)]
            for window, outs in zip(windows, feed(store, new, action), strict=True):
                for out, own, whole in zip(outs, new, history, strict=True):
                    assert_close(out, dense_attention(own[0], *whole[1:], SCALE, window))
        assert store.lengths == [row.shape[1] for row in history]


@pytest.mark.parametrize("order", [[2, 0, 0], [1], [0, 0, 1, 1, 2, 2]])
def test_selected_rows_equal_a_cache_built_in_that_order(backend, order):
    rows = [tokens(40) for _ in range(3)]
    store, rebuilt = filled(rows), filled([rows[index] for index in order])
    store.select(order)
    for _ in range(3):
        new = [tokens(11) for _ in order]
        assert_close(feed(store, new), feed(rebuilt, new), atol=0, rtol=0)


def test_beams_share_their_prompts_pages():
    store = filled([tokens(6400)])
    alone = store.nbytes
    store.select([0] * 4)
    feed(store, [tokens(1)] * 4)
    assert store.nbytes < 1.6 * alone


@pytest.mark.parametrize("removed", [1, 10, 32])
def test_a_rollback_within_a_block_leaves_no_trace(backend, removed):
    storage = Format(Codec(2), Codec(2), sinks=4, recent=28)
    row, new = tokens(100), [tokens(5)]
    store = filled([row], storage)
    feed(store, [tokens(removed)])
    store.truncate([100])
    assert_close(feed(store, new), feed(filled([row], storage), new), atol=0, rtol=0)


def test_after_a_deep_crop_sinks_stay_and_the_rest_is_read_packed(backend):
    row, new = tokens(300), [tokens(1)]
    store = filled([row])
    store.truncate([100])
    only_own_token = Format(Codec(2), Codec(2), sinks=2, recent=1)
    assert_close(feed(store, new), feed(filled([row[:, :100]], only_own_token), new))


def test_a_sliding_layer_stays_bounded_and_never_reads_a_stale_byte(backend):
    store, row = new_store(Format(Codec(8), Codec(8), sinks=2, recent=4), None, 32), tokens(400)
    store.begin([400], "prefill")
    for layer in store.layers:
        for data in buffers(layer):
            data.fill_(0xFF)
    store.truncate([0])
    outs = [feed(store, [part]) for part in row.split(25, 1)]
    for index, window in enumerate((None, 32)):
        out = torch.cat([step[index][0] for step in outs])
        assert error(out, dense_attention(*row, SCALE, window)) < 0.01
    assert [len(layer.keys.data) // HEADS for layer in store.layers] == [7, 1]


def test_a_crop_past_a_sliding_window_is_refused_and_changes_nothing():
    store, new = new_store(INT2, None, 32), [tokens(3)]
    feed(store, [tokens(200)], "prefill")
    untouched = copy.deepcopy(store)
    with pytest.raises(ValueError, match="sliding-window layer has already dropped"):
        store.truncate([100])
    assert_close(feed(store, new), feed(untouched, new), atol=0, rtol=0)


def test_bytes_are_those_really_held():
    store = filled([tokens(1000)])
    in_buffers = sum(data.untyped_storage().nbytes() for data in buffers(store.layers[0]))
    table = 16 * HEADS * 4
    assert store.nbytes == in_buffers + table == held_bytes(store.specs, 1000)
    store.reset()
    assert store.nbytes == 0


@pytest.mark.parametrize(("bits", "saving"), [(4, 3.3), (2, 5.8)])
def test_savings_at_8000_tokens_with_the_default_windows(bits, saving):
    spec = LayerSpec(3, 64, Format(Codec(bits), Codec(bits), sinks=4, recent=128))
    assert 30 * 8000 * 3 * 64 * 2 * 2 / held_bytes([spec] * 30, 8000) >= saving


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda store: store.begin([33], "decode"), "decode mode takes 32"),
        (lambda store: store.begin([1, 1], "decode"), "holds 1 sequences"),
        (lambda store: store.truncate([11]), "cannot shorten"),
        (lambda store: store.select([]), "at least one"),
    ],
)
def test_misuse_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(filled([tokens(10)]))
