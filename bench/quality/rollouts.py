"""The sampler-mismatch report of KV4-RL: how far off-policy a packed cache makes rollouts."""

from collections.abc import Sequence
from dataclasses import asdict, replace

import torch

from accel.config.kv import KV4_RL
from accel.config.model import LoadOptions
from accel.data import prompts
from accel.utils.progress import Progress
from bench.core.candidates import BFLOAT16, Candidate, check_length, load_peer, load_reference
from bench.core.log_probs import Passage, decoded_log_probs, mean_kl, plain_log_probs
from bench.core.results import Row, Section
from bench.core.tracking import tracked
from bench.quality.mismatch import RATIO_CAP, sampler_mismatch

UNPROTECTED: LoadOptions = {"sinks": 0, "recent": 0}


def mismatch(chosen: Sequence[Candidate], count: int, tokens: int, progress: Progress) -> Section:
    """Samples from the first candidate, then scores those same tokens under every setting."""
    checkpoint = chosen[0].checkpoint
    unprotected = [
        replace(c, name=f"{c.name}, no sinks or window", options=c.options | UNPROTECTED)
        for c in chosen
        if c.options.get("kv") == KV4_RL
    ]
    rollouts = _sample(chosen[0], count, tokens, progress)
    sampled = torch.cat([passage.ids[passage.history + 1 :] for passage in rollouts])[:, None]
    plain = load_reference(chosen[0])
    trainer = torch.cat([plain_log_probs(plain, passage)[:-1] for passage in rollouts])
    del plain

    def row(name: str, log_probs: list[torch.Tensor]) -> Row:
        sampler = torch.cat([scores[:-1] for scores in log_probs])
        report = sampler_mismatch(sampler.gather(1, sampled), trainer.gather(1, sampled))
        progress("Scoring rollouts", len(rows) + 1, len(chosen) + len(unprotected) + 1)
        return {"sampler": name, **asdict(report), "kl": mean_kl(sampler, trainer)}

    rows: list[Row] = []
    plain = load_peer(checkpoint, torch.bfloat16, chosen[0].device)
    rows.append(row(BFLOAT16, [plain_log_probs(plain, p) for p in rollouts]))
    del plain
    for candidate in (*chosen, *unprotected):
        model = candidate.load()
        rows.append(row(candidate.name, [decoded_log_probs(model, p)[0] for p in rollouts]))
        del model
    title = (
        f"|Δ log p| to a float32 trainer on {len(sampled):,} tokens sampled from {chosen[0].name}; "
        f"truncated is the share with a ratio above {RATIO_CAP:g}"
    )
    return Section("mismatch", title, rows)


def _sample(sampler: Candidate, count: int, tokens: int, progress: Progress) -> list[Passage]:
    tokenizer, model = sampler.checkpoint.require_tokenizer(), sampler.load()
    rollouts = []
    torch.manual_seed(0)
    for index in tracked(range(count), "Sampling rollouts", progress):
        text = prompts.PROMPTS[index % len(prompts.PROMPTS)]
        prompt = torch.tensor([prompts.encode_prompt(tokenizer, text)], device=model.device)
        check_length(sampler.checkpoint, prompt.shape[1] + tokens)
        # Nothing may reshape the distribution, so a rollout goes on past an end-of-text token.
        ids = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=tokens,
            eos_token_id=None,
            do_sample=True,
            temperature=1.0,
            top_k=0,
        )
        rollouts.append(Passage(ids[0].cpu(), prompt.shape[1]))
    return rollouts
