"""Each method on the pretended GPU."""

import pytest
import torch

import accel
from accel.config.recipe import Recipe
from accel.hf.answers import answer
from accel.io.checkpoint import Checkpoint
from accel.train import design
from accel.train.offline.kinds import SelfKind
from quant import native
from tests.card import Card
from tests.drafting.scripted import alone, whole_chains
from tests.drafting.test_gpu_rounds import SAMPLING, assert_one_wait, rounds_without_values, watched  # noqa: F401
from tests.self_drafting import models

pytestmark = pytest.mark.slow


@pytest.fixture
def without_triton(monkeypatch):
    """The interpreter is slow, and the kernels have tests of their own."""
    monkeypatch.setattr("accel.runtime.devices.warn", lambda _: None)
    with native.use_backend(native.REFERENCE):
        yield


@pytest.mark.parametrize("options", [{}, SAMPLING], ids=["greedy", "sampled"])
@pytest.mark.parametrize("name", ["adamtp", "mtp"])
def test_heads_replay_graphs_and_add_no_wait(llama, adamtp, tmp_path, watched, name, options):  # noqa: F811
    source = models.with_head("qwen3_5_text", tmp_path / "m", layer_types=["full_attention"] * 4)
    rounds = rounds_without_values(
        *((llama, adamtp) if name == "adamtp" else (source, "mtp")), watched, 3, options
    )
    assert_one_wait(rounds)
    assert max(len(counts.replays) for counts in rounds) == {"adamtp": 2, "mtp": 5}[name]


@pytest.mark.filterwarnings("ignore:decoding without CUDA graphs")
@pytest.mark.parametrize("name", ["adamtp", "sbd", "unverified", "tide", "exits", "assistant"])
def test_a_gpu_writes_a_cpus_tokens(llama, adamtp, sbd, routed, tmp_path, without_triton, name):
    source, options = {
        "adamtp": (llama, {"draft": adamtp}),
        "sbd": (llama, {"draft": sbd}),
        "unverified": (llama, {"draft": sbd, "unverified_blocks": 6}),
        "tide": (routed, {"draft": "tide"}),
        "exits": (routed, {}),
        "assistant": (models.with_assistant(tmp_path / "m"), {"draft": "mtp"}),
    }[name]
    prompts, found = torch.tensor(models.prompts()[:2]), []
    with Card():
        for device in ("cpu", "cuda"):
            model = accel.load(source, dtype="float32", device=device, **options)
            ids = (alone(model) if options else model).generate(
                prompts.to(device), max_new_tokens=12
            )
            found.append(ids.tolist())
    assert found[0] == found[1]
    stats = accel.stats(model)
    assert stats.skipped_layers if name == "exits" else stats.drafted_tokens


def test_blocks_attend_to_int4_pages_with_the_gpus_kernels(llama, sbd):
    prompt = torch.tensor(models.prompts()[:1])
    with Card(), whole_chains():
        cache = {"kv": "int4", "sinks": 1, "recent": 4}
        model = accel.load(llama, draft=sbd, dtype="float16", cuda_graphs=False, **cache)
        alone(model).generate(prompt.cuda(), max_new_tokens=7)
    assert accel.stats(model).target_passes == 2


@pytest.mark.parametrize(
    "changes", [{"method": "adamtp"}, {"method": "adamtp", "lora_rank": 2}, {"method": "sbd"}]
)
def test_a_training_step_has_a_cpus_loss(llama, without_triton, changes):
    recipe, losses = design.resolved(Recipe(batch=8, **changes), torch.device("cpu")), []
    examples = answer(accel.load(llama), models.prompts()[:2], (0,), 12)
    with Card():
        for device in ("cpu", "cuda"):
            model = accel.load(llama, device=device)
            trainer = SelfKind(Checkpoint.find(llama), model, recipe, False).new_trainer(
                examples, None
            )
            losses.append(trainer.step(0.9))
            assert trainer.scorer.tokens_per_pass(examples) >= 1
    assert losses[1] == pytest.approx(losses[0], rel=0.05)
