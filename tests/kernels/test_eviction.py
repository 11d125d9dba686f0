import copy

import pytest
import torch

from kvcache.kernels import Cut, compact, compact_together, select
from kvcache.layer import LayerSpec
from kvcache.quantization.codecs import BFLOAT16, Codec, Format
from quant import native
from tests.pages import Paged, buffers

FORMATS = {
    "exact": (Format(), 48),
    "bfloat16": (Format(BFLOAT16, BFLOAT16), 16),
    "int4": (Format(Codec(4), Codec(4), sinks=4, recent=70), 80),
    "k8v2": (Format(Codec(8), Codec(2), sinks=0, recent=8), 32),
    "affine": (Format(Codec(2, True), Codec(8, True), Codec(8, True), 16, 16), 256),
}


@pytest.mark.parametrize(
    ("size", "count", "threshold"),
    [(1, 1, 0.0), (77, 0, -torch.inf), (77, 77, -torch.inf), (300, 300, 0.5), (2500, 1111, -1.0)],
)
def test_selection_keeps_the_best_and_moves_the_fewest(page_backend, size, count, threshold):
    priorities = torch.randn(2, 2, size)
    priorities[0, 0] = (2 * priorities[0, 0]).round() / 2 + 0.0
    priorities[0, 1] = torch.where(priorities[0, 1] > 0, torch.inf, -torch.inf)
    priorities[1, 0] = 0.5
    order, kept = select(priorities, count, threshold)
    for own, places, number in zip(
        *(x.flatten(0, 1).tolist() for x in (priorities, order, kept)), strict=True
    ):
        passing = [place for place in range(size) if own[place] >= threshold]
        best = set(sorted(passing, key=lambda place: (-own[place], -place))[:count])
        movers = iter(sorted(place for place in best if place >= len(best)))
        assert number == len(best)
        assert places == [p if p in best or p >= number else next(movers) for p in range(size)]


def rows_of(paged, head, positions, in_residual=False):
    layer, batch = paged.layer, paged.batch([0, 0])
    if in_residual:
        places = layer.residual_places(int(paged.residuals[1]), head, positions)
        return torch.cat(
            [part.get(*places) for part in (layer.residual_keys, layer.residual_values)]
        )
    places = batch.pool_places(1, head, positions)
    return torch.cat([part.get(*places) for part in (layer.keys, layer.values)])


@pytest.mark.parametrize(("tail", "moves_tail"), [(140, True), (0, True), (75, False)])
@pytest.mark.parametrize(("fmt", "dim"), FORMATS.values(), ids=FORMATS)
def test_compaction_moves_rows_unchanged_and_touches_nothing_else(
    page_backend, fmt, dim, tail, moves_tail
):
    """The heads differ in length, and keep some, none and all of their candidates."""
    paged, size = Paged(LayerSpec(3, dim, fmt), 2, 384), 90
    paged.append([100, 30])
    paged.lengths[1] -= torch.tensor([0, 7, 13], dtype=torch.int32)
    paged.append([0, size + tail])
    order, kept = select(torch.randn(3, size) + torch.tensor([[0], [-9], [9]]), size, 0.3)
    expected, others = [], [data[paged.table[0].flatten()] for data in buffers(paged.layer)[:2]]
    for head, length in enumerate(paged.lengths[1].tolist()):
        start, every = length - tail - size, torch.arange(length)
        parts = (every[:start], start + order[head, : kept[head]], every[start + size :])
        sources = torch.cat(parts if moves_tail else parts[:2])
        expected.append((head, every[: len(sources)], False, rows_of(paged, head, sources)))
        if not moves_tail:
            expected.append((head, parts[2], False, rows_of(paged, head, parts[2])))
        if fmt.residual_pages:
            sinks, last = every[: fmt.sinks], parts[2][-fmt.residual_capacity :]
            rows = rows_of(paged, head, torch.cat((sinks, last)), True)
            expected.append((head, torch.cat((sinks, last - size + kept[head])), True, rows))

    compact(paged.layer, paged.batch([0, 0]).only(1), order, kept, tail, moves_tail)
    assert 0 < kept[0] < size and kept[1:].tolist() == [0, size]
    for head, places, in_residual, rows in expected:
        assert torch.equal(rows_of(paged, head, places, in_residual), rows)
    for data, before in zip(buffers(paged.layer), others, strict=False):
        assert torch.equal(data[paged.table[0].flatten()], before)


def test_compacting_together_equals_compacting_each_layer_and_sequence(page_backend):
    """The layers differ in format, and the sequences in all their counts."""
    cuts, first = [Cut(90, 26, 75), Cut(40, 0, 130), Cut(64, 64, 0)], None
    layers = []
    for fmt, dim in (FORMATS[name] for name in ("int4", "k8v2", "int4", "exact")):
        paged = Paged(LayerSpec(2, dim, fmt), len(cuts), 192)
        first = first or paged
        paged.table, paged.residuals = first.table, first.residuals
        with native.use_backend(native.REFERENCE):
            paged.append([20 + cut.candidates + cut.tail for cut in cuts])
        layers.append(paged.layer)
    expected, batch = copy.deepcopy(layers), first.batch([0] * len(cuts))
    order = torch.full((len(cuts), len(layers), 2, 100), -7, dtype=torch.int32)
    with native.use_backend(native.REFERENCE):
        for index, cut in enumerate(cuts):
            own, kept = select(torch.randn(len(layers), 2, cut.candidates), cut.kept)
            order[index, :, :, : cut.candidates] = own
            for layer, *chosen in zip(expected, own, kept, strict=True):
                compact(layer, batch.only(index), *chosen, cut.tail, moves_tail=False)
    assert not torch.equal(layers[0].keys.data, expected[0].keys.data)
    compact_together(layers, batch, order, cuts)
    for layer, wanted in zip(layers, expected, strict=True):
        assert all(map(torch.equal, buffers(layer), buffers(wanted)))
    with pytest.raises(ValueError, match="count is out of range"):
        compact_together(layers, batch, order, [Cut(101, 5, 0)] * len(cuts))


@pytest.mark.parametrize(
    ("place", "count", "tail", "message"),
    [
        (10, 5, 0, "order is out of range"),
        (0, 5, 0, "order is out of range"),
        (1, 11, 0, "count is out of range"),
        (1, 5, 87, "reach the sinks"),
        (1, 5, -1, "reach the sinks"),
    ],
)
def test_a_bad_compaction_is_refused_before_any_move(native_backend, place, count, tail, message):
    paged = Paged(LayerSpec(2, 32, FORMATS["int4"][0]), 1, 128)
    paged.append([100])
    order, kept = select(torch.randn(2, 10), 5)
    order[1, 1], kept[1] = place, count
    before = [data.clone() for data in buffers(paged.layer)]
    with pytest.raises(ValueError, match=message):
        compact(paged.layer, paged.batch([0]), order, kept, tail)
    assert all(map(torch.equal, before, buffers(paged.layer)))
