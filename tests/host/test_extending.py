"""A new method is one class and one registry line. These are the examples of architecture.md."""

import json
from dataclasses import dataclass

import pytest
import torch

import accel
from accel.compression import stages
from accel.compression.parts import describe, open_bundle, report
from accel.compression.stage import Part, Stage
from accel.hf.model import runtime_of
from drafters.base import Draft
from drafters.sources import SOURCES
from kvcache.eviction.policies import POLICIES
from kvcache.eviction.training.teacher import LearnedPolicy
from kvcache.sparse.index import KeyIndex
from kvcache.sparse.methods import SCANS
from quant.methods import WEIGHT_FORMATS
from quant.methods.base import WeightFormat
from quant.weights import Weight
from tests import tiny


@pytest.fixture
def register(monkeypatch):
    def add(registry, kind):
        monkeypatch.setitem(registry.paths, "new", f"{__name__}:{kind.__name__}")

    return add


class NearMean(LearnedPolicy):
    """Keeps the keys that are nearest to the mean key of its training text."""

    def features(self, tokens, layers=slice(None)):
        keys = tokens.keys.transpose(1, 2)
        return -(keys - self.weights["mean"][layers]).norm(dim=-1, keepdim=True)

    @classmethod
    def train(cls, teacher, rule):
        [means] = teacher.collect(teacher.sequences[0], lambda _, x: [x.keys.mean(0)])
        return cls({"mean": means[:, :, None]})


class Untrainable(LearnedPolicy):
    pass


def test_a_new_scorer_trains_by_its_own_method(llama, tmp_path, register):
    register(POLICIES, NearMean)
    model = accel.load(
        accel.compress(llama, tmp_path, evict="new", kv_budget=150, train_tokens=2048)
    )
    policy, cache = runtime_of(model).parts.eviction.policy, accel.new_cache(model)
    assert (type(policy), list(policy.weights)) == (NearMean, ["mean"])
    tiny.prefill(model, tiny.ids(1, 640), cache)
    assert (cache.store.held == 150).all()


def test_a_scorer_without_training_never_trains_as_another(llama, tmp_path, register):
    register(POLICIES, Untrainable)
    with pytest.raises(NotImplementedError, match="Untrainable has no training"):
        accel.compress(llama, tmp_path / "b", evict="new", train_tokens=2048)


class Counting:
    """Drafts the ids that follow the last one."""

    asked = 0

    def propose(self, requests):
        Counting.asked += 1
        return {row: Draft([own.context[-1] % 200 + 1], [0.9]) for row, own in requests.items()}

    def forget(self, row):
        pass


def test_a_new_source_of_drafts_runs_and_is_saved(llama, tmp_path, register):
    register(SOURCES, Counting)
    model, ids = accel.load(llama, draft="new"), tiny.ids(1, 9)
    expected = tiny.plain(llama).generate(ids, max_new_tokens=20)
    assert torch.equal(model.generate(ids, max_new_tokens=20), expected) and Counting.asked
    model.save_pretrained(tmp_path)
    assert list(runtime_of(accel.load(tmp_path)).sources) == ["lookup", "new"]


class RowInt8(WeightFormat):
    def pack(self, dense, moment):
        scales = dense.float().abs().amax(1, keepdim=True) / 127
        return {"weight": (dense / scales).round().to(torch.int8), "weight_scales": scales}, None

    def read(self, stored):
        codes = stored.own_rows("weight", torch.int8, stored.shape[1])[:, stored.columns]
        dense = codes * stored.own_rows("weight_scales", torch.float32, 1)
        return Weight(dense.to(stored.device))


def test_a_new_weight_format_is_written_inspected_and_loaded(llama, tmp_path, register):
    register(WEIGHT_FORMATS, RowInt8)
    folder, ids = accel.compress(llama, tmp_path, weights="new", device="cpu"), tiny.ids(1, 30)
    logits = accel.load(folder, device="cpu")(ids).logits
    assert 1e-4 < tiny.error(logits, tiny.plain(llama)(ids).logits) < 0.05
    [width] = describe(open_bundle(folder))["packed"]["widths"]
    assert 0 < width["kl"] < 0.01


class Latest(KeyIndex):
    """Needs no index: it takes the last tokens."""

    @staticmethod
    def bytes_for(tokens, spec):
        return 1

    def extend(self, end, read, device):
        pass

    def best(self, queries, tokens, count, read):
        return torch.tensor(tokens[-count:]).int().expand(*queries.shape[:2], -1)


@pytest.mark.parametrize("kv", ["exact", "int8"])
def test_a_new_scan_chooses_the_keys(llama, register, kv):
    register(SCANS, Latest)
    model = accel.load(llama, kv=kv, scan="new", scan_keys=128, scan_from=200, device="cpu")
    ids, mask = tiny.ids(1, 301), torch.ones(301, 301, dtype=torch.bool).tril()
    mask[-1, 4:-124] = False
    expected = tiny.plain(llama)(ids, attention_mask=mask[None, None]).logits[:, -1:]
    assert tiny.error(tiny.decoded_logits(model, ids, 300), expected) < 1e-4 + 0.02 * (kv == "int8")


@dataclass(frozen=True)
class CountsPart(Part):
    name = "counts"
    counts: torch.Tensor

    @classmethod
    def read(cls, entry, bundle):
        return cls(bundle.tensors(cls.file(), entry["sha256"])["counts"])

    def entry(self):
        return {}

    def tensors(self):
        return {"counts": self.counts}

    @classmethod
    def describe(cls, bundle):
        return {"counted": int(cls.of(bundle).counts.sum())}

    @staticmethod
    def report(described):
        yield "Counted", str(described["counted"])


class CountsStage(Stage):
    """Counts the calibration text's tokens."""

    part, label, uses_data = CountsPart, "counting", True

    def __init__(self, options):
        pass

    @staticmethod
    def is_asked(options):
        return True

    def run(self, job):
        return CountsPart(torch.cat(list(map(torch.tensor, job.calibration_text))).bincount())


def test_a_new_stage_is_stored_inspected_and_replaced(llama, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(stages, "STAGES", every := [*stages.STAGES, CountsStage])
        patch.setattr("accel.compression.pipeline.STAGES", every)
        for _ in range(2):
            accel.compress(llama, tmp_path, kv="int4", overwrite=True)
        described = describe(open_bundle(tmp_path))
        assert ("Counted", str(described["calibration"]["tokens"])) in list(report(described))
    assert "accel.counts.safetensors" in json.loads((tmp_path / "accel.json").read_text())["files"]
    with pytest.raises(accel.AccelError, match="part 'counts' that this accel does not know"):
        accel.load(tmp_path)
