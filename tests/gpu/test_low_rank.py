"""Low-rank weights in CUDA graphs, on the pretended GPU."""

import pytest

import accel
from tests import tiny
from tests.gpu.test_graphs import logits_of, padded
from tests.packing import factored

pytestmark = pytest.mark.filterwarnings("ignore:.* ruins this model")


@pytest.fixture(scope="module", params=[None, pytest.param("int4", marks=pytest.mark.exhaustive)])
def folders(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("low")
    source = factored.source(folder / "source", num_hidden_layers=1, num_key_value_heads=1)
    return source, factored.compress(source, folder / "out", weights=request.param)


@pytest.mark.parametrize("unfused", ["", "attention"])
def test_a_replayed_graph_computes_what_the_files_say(folders, card, monkeypatch, unfused):
    """Unfused, the projections are called in turn, and hand their shared product on."""
    monkeypatch.setenv("ACCEL_UNFUSED", unfused)
    model, inputs = accel.load(folders[1], dtype="float32"), padded(5)
    actual = logits_of(model, inputs, 4).cpu()
    assert accel.stats(model).graph_passes == 3
    on_cpu = {name: x.cpu() for name, x in inputs.items()}
    assert tiny.error(actual, logits_of(factored.expanded(*folders), on_cpu, 4)) < 1e-3
