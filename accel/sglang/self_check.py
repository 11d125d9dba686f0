"""On an untested release, a server checks its own answers before it takes a request.

Hooks that fit by name may still be wrong. So a few prompts are decoded, in one batch and then from
the radix cache, with whatever the server has turned on. The reference is the transformers host, or
for a model that is too large to load twice, the server's own prefill, which reads no page.
"""

import asyncio
import logging
import os
import random
import uuid
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import torch
from sglang.srt.entrypoints.warmup import warmup
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.runtime_context import get_model

from accel.errors import AccelError, first_line, warn
from accel.sglang import NAME, SKIP_SELF_CHECK, TESTED_VERSION, versions
from accel.sglang.plan import Plan
from kvcache.eviction.rule import EVICT_EVERY

logger = logging.getLogger(__name__)

# Each prompt is this many random tokens and then their start again, which a trained model goes on
# copying. In the long ones, it must read that from beyond the residual window.
PERIODS = (16, 150, 180)
REPEATED, ANSWER_TOKENS, TOP = 12, 12, 20
COMPARED_STEPS = (0, 1, 5, ANSWER_TOKENS - 1)
# The KL from the reference, as a share of the KL between the answers to unrelated prompts.
EXACT_BOUND, LOSSY_BOUND = 0.02, 0.25
MOST_REFERENCE_BYTES = 4e9

# Gives the log-probabilities `[tokens]` of some tokens, after a context.
Reference = Callable[[list[int], list[int]], Awaitable[torch.Tensor]]


class Step(NamedTuple):
    """The likeliest `tokens` after `context`, and their served `logprobs` `[tokens]`."""

    context: list[int]
    tokens: list[int]
    logprobs: torch.Tensor


def add_warmup() -> None:
    """The HTTP server runs its warmups before it answers a request."""
    warmup(NAME)(lambda mode, manager: check(manager))


class EngineCheck:
    """Hooks on the last steps of `Engine.__init__`, which is running when they are applied."""

    def __init__(self, plan: Plan) -> None:
        self._manager: Any = None

    def keep_manager(self, result: None, manager: Any, *args: Any, **kwargs: Any) -> None:
        self._manager = manager if Plan.is_inherited() else None

    def run(self, loop: asyncio.AbstractEventLoop) -> None:
        """Only the first node has a tokenizer manager."""
        manager, self._manager = self._manager, None
        if manager and loop.is_running():
            warn("an Engine that is built inside an event loop cannot run the self-check")
        elif manager:
            loop.run_until_complete(check(manager))


async def check(manager: Any) -> None:
    plan, version = Plan.inherited(), versions.installed_version()
    assert plan
    if not manager.is_generation:
        warn("the self-check needs a model that generates, and is skipped")
        return
    try:
        outcome = await _compare(manager, plan)
    except Exception as error:  # any failure refuses the release
        raise AccelError(
            f"the self-check failed on SGLang {version}: {first_line(error)}. Use SGLang "
            f"{TESTED_VERSION}, or set {SKIP_SELF_CHECK}=1"
        ) from error
    logger.warning("accel: the self-check passed on SGLang %s: %s", version, outcome)


async def _compare(manager: Any, plan: Plan) -> str:
    methods, vocabulary = plan.methods, manager.model_config.vocab_size
    chance, salt = random.Random(0), uuid.uuid4().hex
    room = manager.max_req_input_len - REPEATED - ANSWER_TOKENS - 2
    # Special tokens lie at either end of a vocabulary.
    ordinary = range(vocabulary // 10, vocabulary // 2)
    texts = [chance.choices(ordinary, k=min(period, room)) for period in PERIODS]
    prompts = [text + text[:REPEATED] for text in texts]
    steps: list[Step] = []
    for _ in ("fresh", "cached"):
        for answer in await asyncio.gather(*(_decode(manager, ids, salt) for ids in prompts)):
            steps += answer
    if methods.eviction or methods.scan:
        # These may rightly lose what a long prompt has.
        steps = [step for step in steps if len(step.context) < EVICT_EVERY]

    name, reference = _reference(manager, plan)
    # Within the residual window, no format loses anything.
    near = [x for x in steps if methods.kv.is_exact or len(x.context) <= methods.kv.recent]
    far = [x for x in steps if not methods.kv.is_exact and len(x.context) > methods.kv.recent]
    unrelated, parts = chance.choices(ordinary, k=PERIODS[0]), []
    for group, bound, place in ((near, EXACT_BOUND, ""), (far, LOSSY_BOUND, " on packed pages")):
        if group:
            error, scale = await _measure(group, reference, unrelated)
            parts.append(f"{error:.2g}{place}, where {bound * scale:.2g} is allowed")
            outcome = f"decoding differs from {name} by a KL of {', and of '.join(parts)}"
            # The margin is for dummy weights, which answer all prompts alike. NaN fails.
            if not error <= bound * scale + 1e-5:
                raise AccelError(outcome)
    return outcome


async def _measure(
    steps: list[Step], reference: Reference, unrelated: list[int]
) -> tuple[float, float]:
    """The mean KL from the reference, and from its answer to an unrelated prompt."""
    tokens = sorted({token for step in steps for token in step.tokens})
    elsewhere = dict(zip(tokens, (await reference(unrelated, tokens)).tolist(), strict=True))
    error = scale = 0.0
    for step in steps:
        error += _divergence(step.logprobs, await reference(step.context, step.tokens))
        scale += _divergence(step.logprobs, torch.tensor([elsewhere[t] for t in step.tokens]))
    return error / len(steps), scale / len(steps)


async def _ask(manager: Any, ids: list[int], count: int, **fields: Any) -> Any:
    sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
    request = GenerateReqInput(
        input_ids=ids, sampling_params=sampling, return_logprob=True, **fields
    )
    return [reply async for reply in manager.generate_request(request, None)][-1]["meta_info"]


async def _decode(manager: Any, prompt: list[int], salt: str) -> list[Step]:
    meta = await _ask(manager, prompt, ANSWER_TOKENS, top_logprobs_num=TOP, cache_salt=salt)
    chosen, tops = meta["output_token_logprobs"], meta["output_top_logprobs"]
    if len(chosen) != ANSWER_TOKENS:
        raise AccelError(f"an answer has {len(chosen)} tokens in place of {ANSWER_TOKENS}")
    if any(own[0] < top[0][0] - 1e-3 for own, top in zip(chosen, tops, strict=True)):
        raise AccelError("a greedy answer has a token that is not the likeliest")
    answer = [entry[1] for entry in chosen]
    return [
        Step(prompt + answer[:at], [e[1] for e in tops[at]], torch.tensor([e[0] for e in tops[at]]))
        for at in COMPARED_STEPS
    ]


def _reference(manager: Any, plan: Plan) -> tuple[str, Reference]:
    async def prefill(context: list[int], tokens: list[int]) -> torch.Tensor:
        fields = {"token_ids_logprob": tokens, "cache_salt": uuid.uuid4().hex}
        meta = await _ask(manager, context, 1, **fields)
        return torch.tensor([entry[0] for entry in meta["output_token_ids_logprobs"][0]])

    async def host(context: list[int], tokens: list[int]) -> torch.Tensor:
        with torch.no_grad():
            logits = model(torch.tensor([context])).logits[0, -1]
        return torch.log_softmax(logits.float(), 0)[tokens]

    if (model := _small_model(plan)) is None:
        return "the server's prefill", prefill
    return "transformers", host


def _small_model(plan: Plan) -> Any:
    """The served weights in the transformers host, on the CPU, if it can have just those."""
    from accel.hf.loading import load_exact
    from accel.io.checkpoint import Checkpoint

    given = get_model()
    is_changed = given.json_model_override_args != "{}" and not plan.is_packed
    if is_changed or given.quantization or given.load_format not in ("auto", "safetensors"):
        return None
    try:
        checkpoint = Checkpoint.find(given.model_path, revision=given.revision)
        if sum(map(os.path.getsize, checkpoint.weight_files())) > MOST_REFERENCE_BYTES:
            return None
        return load_exact(checkpoint.read_as(plan.methods.weights), "cpu", None)
    except AccelError:
        return None


def _divergence(served: torch.Tensor, other: torch.Tensor) -> float:
    """The KL between log-probabilities `[some tokens]`, with all other tokens as one."""
    p, q = (x.double().exp() for x in (served, other))
    p, q = (torch.cat((x, 1 - x.sum(0, keepdim=True))).clamp(min=1e-9) for x in (p, q))
    return float((p * (p / q).log() - p + q).sum())
