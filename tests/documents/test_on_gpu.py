"""Saved and composed caches on the pretended GPU."""

import pytest
import torch

import accel
from accel.compression.parts import open_bundle
from accel.compression.stages.documents import DocumentsPart
from quant import native
from tests import tiny
from tests.card import Card
from tests.documents.models import with_random_adapters

pytestmark = pytest.mark.slow
OPTIONS = {"kv": "int8", "sinks": 1, "recent": 4}


def decoded(model, cache):
    steps = torch.arange(3, device=model.device).view(3, 1, 1)
    return torch.cat([tiny.forward(model, step, cache) for step in steps]).float().cpu()


@pytest.mark.parametrize("method", ["attuner", "comem"])
def test_graphs_follow_a_caches_adapters_and_layers(llama, tmp_path, method):
    bundle, found = with_random_adapters(llama, tmp_path / "bundle", method), []
    with Card():
        for device, dtype in (("cpu", None), ("cuda", "float16")):
            model = accel.load(bundle, device=device, dtype=dtype, **OPTIONS)
            if method == "comem":
                memory = accel.DocumentMemory(model, tiny.tokenizer(), tmp_path)
                memory.add(["One note.", "Another."])
                cache = memory.recall("Which?").cache
            else:
                cache = accel.DocumentCache(model, tmp_path).compose(
                    list(torch.arange(30).view(3, 10))
                )
            cache.save(tmp_path / device)
            plain = decoded(model, accel.new_cache(model))
            found.append(torch.cat((plain, decoded(model, cache))))
        assert len(model._accel.graphs._steps) == 2
        assert tiny.error(found[1], found[0]) < 0.03
        assert (
            tiny.error(decoded(model, accel.load_cache(model, tmp_path / "cpu")), found[0][3:])
            < 0.03
        )
        assert torch.equal(decoded(model, accel.load_cache(model, tmp_path / "cuda")), found[1][3:])


@pytest.mark.filterwarnings("ignore:running on the")
@pytest.mark.parametrize("method", ["attuner", "comem"])
def test_adapters_train_on_a_gpu(llama, tmp_path, monkeypatch, method):
    monkeypatch.setattr("accel.compression.documents.distillation.HELD_OUT_SETS", 1)
    (data := tmp_path / "text").write_text("".join(f"Row {n} holds {n * n}. " for n in range(400)))
    with Card(), native.use_backend(native.REFERENCE):
        options = {"documents": method, "document_minutes": 0.001, "device": "cuda"}
        part = DocumentsPart.of(
            open_bundle(accel.compress(llama, tmp_path / "b", data=data, **options))
        )
    assert part.training["steps"] and part.weights["layers.1.query.up"].any()
