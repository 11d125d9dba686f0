"""Training a drafter on the pretended GPU."""

from types import SimpleNamespace

import pytest
import torch

from accel.config.recipe import Recipe
from accel.train import design
from drafters.train.metrics import draft_metrics
from drafters.train.trainer import Trainer
from quant.weights import Weight
from tests.card import Card
from tests.drafting.networks import CONFIGS, METHOD_CONFIGS, example, network, tables

CHOSEN = {"mlp head": CONFIGS["mlp head"], **METHOD_CONFIGS}


class OnTheHost(torch.Generator):
    def __new__(cls, device=None):
        return super().__new__(cls)


def answered(length, aux_layers):
    case = example(length, aux_layers)
    teacher = torch.randint(256, (length - 5, 8), dtype=torch.int32), torch.randn(length - 5, 8)
    return case._replace(teacher_ids=teacher[0], teacher_logits=teacher[1])


@pytest.mark.parametrize("name", CHOSEN)
@pytest.mark.slow
def test_a_step_waits_once_and_has_a_cpus_loss(name, monkeypatch):
    # torch's CPU build has no generator for a GPU.
    monkeypatch.setattr(torch, "Generator", OnTheHost)
    shape, frozen = network(CHOSEN[name]).shape, tables(torch.arange(200, 290))
    examples = [answered(length, len(shape.layer_ids)) for length in (20, 33)]

    def trainer_for(frozen):
        return Trainer(shape, frozen, examples, "distill+auf", 1e-3, 2, seed=0)

    expected = trainer_for(frozen).step(0.0)
    with Card() as card:
        embedding, head = (Weight(table.dense().cuda()) for table in frozen[:2])
        trainer = trainer_for(
            frozen._replace(embedding=embedding, head=head, ids=frozen.ids.cuda())
        )
        assert trainer.step(0.0) == pytest.approx(expected, rel=0.05)
        # Steps 1, 2, 4 and so on also renew the optimizer's basis.
        trainer.step(0.1)
        before = trainer.state()["norm.weight"].cpu()
        with card.counting() as counts:
            trainer.step(0.9)
        assert counts.syncs == ["a blocking copy to the host"]
        assert not torch.equal(trainer.state()["norm.weight"].cpu(), before)
        assert draft_metrics(trainer.scorer, examples).tokens_per_pass >= 1


@pytest.mark.parametrize(
    ("device", "given", "free_gb", "expected"),
    [("cpu", None, 900, 8), ("cuda", None, 900, 256), ("cuda", None, 90, 50), ("cuda", 70, 90, 70)],
)
def test_the_store_suits_the_device(tmp_path, monkeypatch, device, given, free_gb, expected):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free_gb * 1e9))
    recipe = design.resolved(Recipe(store_gb=given), torch.device(device))
    assert design.store_gb(recipe, tmp_path, 10**10) == expected
