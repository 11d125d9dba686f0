"""Speculation from end to end, with a random block drafter of the size of DFlash's for Qwen3-8B.

Its acceptance means nothing. A round's cost does: it is the tokens that a round must write to pay.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from accel.errors import warn
from accel.hf.runtime import tables_of
from accel.runtime import draft_sources
from bench.core import timing
from bench.core.log_probs import Passage, decoded_log_probs
from bench.core.results import Row
from bench.engines.answering import Answerer, Answers, in_graphs
from bench.gpu import models
from bench.gpu.stage import Stage
from bench.speed import acceptance
from drafters.base import Source
from drafters.block_drafter.drafting import BlockSource
from drafters.dflash.shape import LayerMask, Shape, Tables
from drafters.methods.assembly import assemble

LAYER_IDS, BLOCK = (1, 9, 17, 25, 33), 16
# Only these few tokens are ever likely, so that some drafts are accepted.
LIKELY_TOKENS, LIKELY_GAIN = 4, 16


def compare(stage: Stage) -> Iterator[Row]:
    model = models.plain(stage)
    model.get_output_embeddings().weight[:LIKELY_TOKENS] *= LIKELY_GAIN
    model = models.loaded(model)
    drafter = {draft_sources.DRAFTER: _random_drafter(model, stage.pick(LAYER_IDS, (0,)))}
    answerers = {
        "plain": Answerer(model, sources={}),
        "drafter, whole drafts": Answerer(model, sources=drafter, ignores_cost=True),
        "drafter, as the controller chooses": Answerer(model, sources=drafter),
        "lookup": Answerer(model, sources=draft_sources.sources(None)),
    }
    context, tokens, rounds, batches = stage.pick((1000, 96, 3, (1, 8)), (20, 6, 1, (2,)))
    for batch, name in stage.in_time([(batch, name) for batch in batches for name in answerers]):
        prompts = models.random_ids(model, batch, context).tolist()
        _, *answers = (answerers[name].answer(prompts, tokens) for _ in range(rounds + 1))
        seconds = [a.seconds / (a.passes - 1) for a in answers]
        if name == "plain":
            plain_seconds = seconds
        drafts, error = acceptance.pooled(answers), _shortfall(model, prompts[-1], answers)
        yield {
            "drafts": name,
            "batch": batch,
            "ms_per_round": timing.spread([1e3 * s for s in seconds]),
            "cost_in_plain_steps": timing.ratio(seconds, plain_seconds),
            "drafting_share": drafts.draft_seconds / sum(a.seconds for a in answers),
            "verified": drafts.verified.total(),
            "accepted": drafts.accepted.total(),
            "in_graphs": in_graphs(answers),
            "error": error,
            "ok": error < models.TOLERANCE and bool(drafts.verified or "whole" not in name),
        }


def _random_drafter(model: Any, layer_ids: tuple[int, ...]) -> Source:
    config = model.config
    shape = Shape(
        hidden=config.hidden_size,
        vocabulary=config.vocab_size,
        layer_ids=layer_ids,
        block=BLOCK,
        is_shifted=False,
        mask_token=config.vocab_size - 1,
        layer_masks=(LayerMask(window=None, is_causal=False),) * len(layer_ids),
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        dim=config.head_dim,
        inner=config.intermediate_size,
        frequencies=tuple(1e6 ** (-n / config.head_dim) for n in range(0, config.head_dim, 2)),
    )
    with model.device:
        network = assemble(shape).requires_grad_(False)
    source = BlockSource(network, Tables(*tables_of(model)), model.dtype)
    source.warn = warn
    return source


def _shortfall(model: Any, prompt: Sequence[int], answers: Sequence[Answers]) -> float:
    """How far the worst token of an answer is below the model's best, in the logits' range.

    In 16 bits a near tie may go either way, so the tokens need not be those of plain decoding.
    """
    answer = answers[-1].rows[-1]
    passage = Passage(torch.tensor([*prompt, *answer[:-1]]), len(prompt) - 1)
    with models.without_graphs(model):
        scores = decoded_log_probs(model, passage)[0]
    lowest, best = scores.aminmax(dim=-1)
    gaps = best - scores.gather(1, torch.tensor(answer)[:, None])[:, 0]
    return float((gaps.max() / (best - lowest).mean()).nan_to_num(1e9))
