"""Why a drafter is seldom accepted. Each likely cause is tested on the task's own answers."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from accel.data import built_in
from accel.data.prompts import encode_prompt
from accel.hf.answers import answer
from accel.hf.drafting import scorer_for
from accel.io.checkpoint import Checkpoint
from accel.io.drafter_files import DrafterFiles
from accel.probe.configs import text_config
from bench.core.results import Row
from drafters.control.stats import DraftStats
from drafters.train.examples import Example
from drafters.train.scoring import DraftScorer

PROMPTS, ANSWER_TOKENS = 6, 96
# Acceptance is low below this many drafts a round, or below this share of the rate in training.
LOW_DRAFTS, LOW_SHARE = 0.3, 0.6
# An alternative counts as better if its accepted drafts exceed both this factor and this margin.
BETTER_TIMES, BETTER_BY = 1.1, 0.1


def is_suspect(files: DrafterFiles, stats: DraftStats) -> bool:
    """The controller may have held drafts back, so only `diagnose` can tell."""
    return _is_low(files, stats.tokens / max(1, stats.rounds))


def _is_low(files: DrafterFiles, tokens_per_pass: float) -> bool:
    trained = files.origin.get("held_out_tokens_per_pass", 1) - 1
    return bool(tokens_per_pass - 1 < max(LOW_DRAFTS, LOW_SHARE * trained))


def diagnose(
    files: DrafterFiles, target: Checkpoint, model: Any, prompts: Sequence[Sequence[int]]
) -> Row | None:
    """None if whole drafts are accepted well enough."""
    shape, depth = files.shape, text_config(target.config).num_hidden_layers
    offsets = [m for m in (0, -1, 1) if all(0 <= index + m < depth for index in shape.layer_ids)]
    aux_layers = sorted({index + offset for index in shape.layer_ids for offset in offsets})
    scorer = scorer_for(files, model)

    def answered(batch: Sequence[Sequence[int]]) -> list[Example]:
        room = target.model_spec.context - max(map(len, batch))
        return answer(model, batch, aux_layers, min(ANSWER_TOKENS, room))

    def score(examples: list[Example], offset: int = 0, flips_layout: bool = False) -> float:
        trial = copy.copy(scorer.network)
        columns = [aux_layers.index(i + offset) for i in shape.layer_ids]
        trial.shape = replace(shape, is_shifted=shape.is_shifted != flips_layout)
        moved = [example._replace(features=example.features[:, columns]) for example in examples]
        return DraftScorer(trial, scorer.tables).tokens_per_pass(moved)

    examples = answered(prompts[:PROMPTS])
    if not _is_low(files, found := score(examples)):
        return None

    def is_better(other: float) -> bool:
        return other - 1 > max(BETTER_TIMES * (found - 1), found - 1 + BETTER_BY)

    def row(cause: str, evidence: str) -> Row:
        return {"tokens_per_pass": found, "cause": cause, "evidence": evidence}

    has_layouts = shape.block > 1 and not shape.method
    if has_layouts and is_better(other := score(examples, flips_layout=True)):
        setting = f"sample_from_anchor: {str(not shape.is_shifted).lower()}"
        return row("layout", f"it gets {other:.2f} with {setting} in its config.json")
    other, offset = max((score(examples, offset), offset) for offset in offsets[1:] or offsets)
    if is_better(other):
        ids = [index + offset for index in shape.layer_ids]
        return row("layer ids", f"it gets {other:.2f} with the target_layer_ids {ids}")
    for difference in files.differences(target)[::-1]:
        cause = "template" if "template" in difference else "model"
        return row(cause, f"it was trained for a model with {difference}")
    texts = built_in.prompts(seed=2**31)
    usual = score(answered([encode_prompt(target.tokenizer, next(texts)) for _ in range(PROMPTS)]))
    trained = files.origin.get("held_out_tokens_per_pass", 0)
    if is_better(usual) or is_better(trained):
        where = "on built-in prompts" if usual > trained else "in training"
        best = max(usual, trained)
        return row("domain", f"it got {best:.2f} {where}; train it with such prompts in --data")
    return row("training", f"it gets only {usual:.2f} on built-in prompts too; train it for longer")
