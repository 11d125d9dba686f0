"""Every feature on each of today's popular families, tiny and random."""

import functools
import random
import re
import warnings

import pytest
import torch

import accel
from accel.cli.model_report import features
from accel.hf.runtime import runtime_of
from accel.probe.anatomy import anatomy_of
from tests import manual, tiny, zoo
from tests.tiny import decoded_logits, error
from tests.zoo import unpacked

every_family = pytest.mark.parametrize("kind", zoo.FAMILIES)
pytestmark = pytest.mark.filterwarnings("ignore:.*(poor answers|wider ones|ruins this)")


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    @functools.cache
    def saved(kind, dtype=torch.bfloat16):
        return tiny.save(zoo.model(kind).to(dtype), tmp_path_factory.mktemp(kind))

    return saved


def typical_error(actual, expected):
    """The median token's. In a random model, a few pick other experts at the least change."""
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).detach().median())


def repetitive_batch():
    """Rows of 110, 70 and 93 tokens, in which lookup finds drafts."""
    ids = torch.randint(12, (3, 110))
    return ids, (torch.arange(110) >= torch.tensor([[0], [40], [17]])).long()


@every_family
def test_fewer_bits_cost_more_accuracy_and_hold_fewer_bytes(family, kind):
    ids = tiny.ids(1, 200)
    expected = tiny.plain(family(kind))(ids).logits[:, 150:]

    def measured(kv):
        model = accel.load(family(kind), kv=kv, recent=4, device="cpu")
        pages = sum(spec.page_bytes for spec in accel.new_cache(model).store.specs)
        return typical_error(decoded_logits(model, ids, 150), expected), -pages

    (errors, sizes) = zip(*map(measured, ("int8", "int4", "int2")), strict=True)
    assert 0 < errors[0] < errors[1] < errors[2] and sizes[0] < sizes[1] < sizes[2]
    assert errors[0] < min(0.05, errors[1] / 5)


@every_family
def test_a_calibrated_bundle_is_about_as_good_as_hadamard_or_better(family, kind, tmp_path):
    (tmp_path / "text.txt").write_text("".join(map(chr, torch.randint(32, 127, (2000,)))))
    bundle = accel.compress(
        family(kind), tmp_path / "out", data=tmp_path / "text.txt", device="cpu"
    )
    ids = torch.randint(94, (2, 200))
    expected = tiny.plain(family(kind))(ids).logits[:, 120:]
    models = (accel.load(x, kv="int4", recent=4, device="cpu") for x in (bundle, family(kind)))
    balanced, hadamard = (typical_error(decoded_logits(x, ids, 120, 32), expected) for x in models)
    assert balanced < 1.2 * hadamard


@every_family
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kv": "int4", "recent": 8},
        {"kv": "int8", "evict": "snapkv", "kv_budget": 64, "recent": 32},
    ],
    ids=["exact", "int4", "evicting"],
)
def test_drafts_change_no_token_in_a_padded_batch(family, kind, options, verify_everything):
    ids, mask = repetitive_batch()
    given = {"attention_mask": mask, "max_new_tokens": 40, "eos_token_id": None}
    given |= {"suppress_tokens": list(range(3, tiny.VOCABULARY))}
    given |= {"output_logits": True, "return_dict_in_generate": True}
    expected = accel.load(family(kind), device="cpu", **options).generate(ids, **given)
    model = accel.load(family(kind), device="cpu", draft="lookup", **options)
    actual = model.generate(ids, **given)
    assert typical_error(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-4
    # A stock module's last bit may depend on the block's width, and tip a code and then a router.
    assert (actual.sequences == expected.sequences).all(1).sum() >= (2 if options else 3)
    assert 0 < accel.stats(model).accepted_tokens < accel.stats(model).drafted_tokens


@every_family
def test_eviction_frees_bytes_and_keeping_everything_changes_nothing(family, kind):
    ids, cut = tiny.ids(1, 700), slice(660, None)
    expected = tiny.plain(family(kind))(ids).logits[:, cut]

    def run(**size):
        model = accel.load(family(kind), evict="key-norm", recent=16, device="cpu", **size)
        cache = accel.new_cache(model)
        tiny.prefill(model, ids[:, : cut.start], cache)
        return error(tiny.forward(model, ids[:, cut], cache), expected), cache.nbytes

    (same, whole), (changed, evicted) = run(kv_budget=1000), run(kv_budget=64)
    assert same < 2e-5 < changed and evicted < 0.7 * whole


@every_family
def test_packed_weights_hold_the_model_in_fewer_bytes(family, kind, tmp_path):
    source = family(kind, torch.float32)
    packed = accel.compress(
        source, tmp_path / "out", weights="rrq", calibration_tokens=0, device="cpu"
    )
    ids, dense = tiny.ids(1, 40), accel.load(family(kind), device="cpu")
    wide, narrow = (
        accel.load(packed, weight_bits=bits, dtype="float32", device="cpu") for bits in (8, 4)
    )
    assert error(wide(ids).logits, unpacked(source, wide)(ids).logits) < 2e-3
    assert error(decoded_logits(wide, ids, 20), wide(ids).logits[:, 20:]) < 2e-3
    assert error(tiny.plain(packed)(ids).logits, wide(ids).logits) < 2e-3
    assert narrow.get_memory_footprint() < 0.75 * dense.get_memory_footprint()
    assert wide.num_parameters() == dense.num_parameters()
    for name in runtime_of(wide).anatomy.experts:
        assert all(matrix.grid.bits == 8 for matrix in wide.get_submodule(name).matrices)


@every_family
def test_calibrated_weights_lose_less_than_plain_rounding(family, kind, tmp_path):
    source, letters = family(kind, torch.float32), random.Random(0).choices("etaoin shrd", k=20000)
    (tmp_path / "text.txt").write_text("".join(letters[200:]))
    ids = torch.tensor([tiny.tokenizer()("".join(letters[:200])).input_ids])
    expected, kl = tiny.plain(source)(ids).logits, []
    for text in (
        {"calibration_tokens": 0},
        {"calibration_tokens": 2048, "data": tmp_path / "text.txt"},
    ):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* ruins this model")
            packed = accel.compress(source, tmp_path / str(len(kl)), weights="int4", **text)
            kl.append(tiny.kl(accel.load(packed, device="cpu")(ids).logits, expected))
    assert kl[1] < 0.75 * kl[0]


@every_family
def test_a_saved_model_is_the_checkpoint_again(family, kind, tmp_path):
    model, plain = accel.load(family(kind), device="cpu"), tiny.plain(family(kind))
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(
        tiny.plain(tmp_path).state_dict(), plain.state_dict(), atol=0, rtol=0
    )
    assert model.num_parameters() == plain.num_parameters()


def test_the_manuals_table_is_what_doctor_finds():
    rows = re.findall(r"\| `(\w+)` \|.*\| (yes|no) \| (yes|no) \|", manual.text("docs/models.md"))
    assert len(rows) > 12
    for kind, scan, fused in rows:
        works = {x.part: x.state == "ok" for x in features(anatomy_of(zoo.config(kind)))}
        assert (works.pop("key scan"), works.pop("fused layers")) == (
            scan == "yes",
            fused == "yes",
        ), kind
        assert all(works.values()), kind
