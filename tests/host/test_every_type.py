"""Each model type in the installed transformers equals transformers, or is refused by name."""

import warnings

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

import accel
from tests import tiny, zoo
from tests.tiny import decoded_logits, error

PROMPT, PADDING = 70, 31
OPTIONS = {"max_new_tokens": 30, "eos_token_id": None, "do_sample": False}


def reference(kind, folder, ids, mask):
    """Transformers' float32 logits and greedy tokens, past the windows."""
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        (built := zoo.model(kind)).save_pretrained(folder)
        plain = tiny.plain(folder)
        # Transformers cannot read back every model that it saves, and then makes up weights.
        assert torch.equal(*(m.get_input_embeddings().weight.float() for m in (built, plain)))
        return plain(ids).logits, plain.generate(ids, attention_mask=mask, **OPTIONS)


def inputs():
    return tiny.ids(2, PROMPT), (torch.arange(PROMPT) >= torch.tensor([[0], [PADDING]])).long()


def check(folder, ids, mask, logits, tokens):
    model = accel.load(folder, device="cpu")
    assert error(model(ids).logits, logits) < 2e-5
    assert error(decoded_logits(model, ids, 45), logits[:, 45:]) < 2e-5
    assert torch.equal(model.generate(ids, attention_mask=mask, **OPTIONS), tokens)


@pytest.mark.parametrize("kind", [*zoo.FAMILIES, "jamba", "bart", "gemma4", "qwen3_vl", "mistral3"])
def test_a_family_equals_transformers(kind, tmp_path):
    given = inputs()
    check(tmp_path, *given, *reference(kind, tmp_path, *given))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kinds", "least"),
    [(zoo.causal_types, 105), (lambda: MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, 20)],
    ids=["causal", "wrappers"],
)
def test_no_type_crashes_or_differs(kinds, least, tmp_path):
    equal, refused, unbuilt, wrong = [], {}, [], {}
    given = inputs()
    for kind in kinds():
        folder = tmp_path / kind
        try:
            expected = reference(kind, folder, *given)
        except Exception:  # a shrunk config fails in transformers in many ways
            unbuilt.append(kind)
            continue
        try:
            check(folder, *given, *expected)
            equal.append(kind)
        except Exception as failure:
            is_refusal = isinstance(failure, accel.AccelError) and f"{kind!r}" in str(failure)
            (refused if is_refusal else wrong)[kind] = f"{type(failure).__name__}: {failure}"[:200]
    print(  # noqa: T201
        f"{len(equal)} equal; {len(unbuilt)} cannot be built tiny; refused:",
        *refused.values(),
        sep="\n",
    )
    assert not wrong
    assert len(equal) >= least
