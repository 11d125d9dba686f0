"""Speculative decoding in place of transformers' sampling loop.

Each pass concatenates the rows' blocks, so a row without a draft pays for no padding, and a
finished row costs nothing. On a GPU a round waits for the device once: drafting, the pass and the
target's picks are all queued, and then one copy brings back the picks and the drafts.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers.generation import GenerateDecoderOnlyOutput

from accel.errors import warn
from accel.hf import processors
from accel.hf.aux_hidden import AuxHiddenStates
from accel.hf.cache import CACHE_KEYWORD, PagedCache
from accel.hf.forward import forward_ragged, is_given
from accel.hf.lending import lending
from accel.hf.picking import BatchPicker
from accel.hf.transcript import Transcript
from accel.probe.configs import fixed_rope_length, is_longrope
from drafters.base import Pick, Request
from drafters.control.clock import Instant
from drafters.control.controller import Controller
from drafters.control.round import Round
from drafters.verify import Sampler, Tree, accept, checked
from kvcache.quantization.codecs import MAX_DECODE_TOKENS
from kvcache.trees import Trees, along

# Inputs that only the prefill needs, or that this loop rebuilds itself.
_KNOWN_INPUTS = {
    CACHE_KEYWORD,
    "attention_mask",
    "inputs_embeds",
    "logits_to_keep",
    "position_ids",
    "tokenizer",
    "use_cache",
}


def unsupported_feature(
    model: Any, prompt: torch.Tensor, logits_processors: Any, config: Any, inputs: Mapping[str, Any]
) -> str | None:
    """The feature that prevents speculative decoding in this `generate`, or None."""
    if not isinstance(inputs.get(CACHE_KEYWORD), PagedCache) or not inputs.get("use_cache"):
        return "use_cache=False"
    if unknown := [name for name in inputs.keys() - _KNOWN_INPUTS if is_given(inputs[name])]:
        return min(unknown)
    # A single row calls its processors once for each token, in order, so any of them will do.
    if len(prompt) > 1 and (name := processors.first_unknown(logits_processors)):
        return f"the logits processor {name} in a batch"
    if config.output_hidden_states:
        return "output_hidden_states"
    fixed = fixed_rope_length(model._accel.anatomy.config)
    embeddings = inputs.get("inputs_embeds")
    start = prompt.shape[1] + (0 if embeddings is None else embeddings.shape[1])
    # LongRoPE changes only once, and dynamic scaling with every token.
    is_past = start > (fixed or 0) and is_longrope(model._accel.anatomy.config)
    if fixed and start + config.max_length - prompt.shape[1] > fixed and not is_past:
        return f"a RoPE scaling that changes with the length, past {fixed} tokens"
    return None


class Speculation:
    """One `generate`, with the arguments of transformers' `_sample`.

    `prompt` is `[batch, columns]`.
    """

    def __init__(
        self,
        model: Any,
        controller: Controller,
        prompt: torch.Tensor,
        logits_processors: Any,
        criteria: Any,
        config: Any,
        streamer: Any,
        inputs: dict[str, Any],
    ) -> None:
        self._model, self._controller, self._prompt = model, controller, prompt
        self._config, self._streamer, self._inputs = config, streamer, inputs
        if model.device.type == "cuda":
            controller.run_ahead_of(model.device)
        self._rows = range(len(prompt))
        self._cache: PagedCache = inputs[CACHE_KEYWORD]
        self._transcript = Transcript(prompt, criteria, config, streamer)
        self._processors = processors.for_each_row(logits_processors, len(prompt))
        self._sampler = Sampler(len(prompt), is_greedy=not config.do_sample)
        # On a CPU it is cheaper to process only the slots that are reached.
        is_batched = prompt.is_cuda and all(map(processors.may_run_ahead, logits_processors))
        self._picker = BatchPicker(prompt, logits_processors, self._sampler) if is_batched else None
        ids, mask = self._transcript.sequences(), inputs.get("attention_mask")
        shown = mask.bool().cpu() if mask is not None and mask.shape == ids.shape else ids >= 0
        self._contexts = [own[real].tolist() for own, real in zip(ids, shown, strict=True)]
        self._prompt_lengths: list[int] = []
        self._first_positions: list[int] = []
        layer_ids = controller.reader.layer_ids if controller.reader else ()
        self._aux_hidden = AuxHiddenStates(layer_ids, self._cache)
        if controller.is_trusting and config.do_sample:
            warn("unverified_blocks applies to greedy decoding, so sampled blocks are verified")

    def run(self) -> Any:
        lent = lending(self._controller, self._model._accel, self._cache, self._starts)
        with self._aux_hidden.on(self._model), lent:
            self._read_prompt()
            try:
                while not self._transcript.is_done:
                    self._round()
                self._sampler.finish(self._transcript.released)
                if self._config.return_dict_in_generate or self._cache.is_user_defined:
                    self._align_cache()
            except BaseException:
                self._drop_unreleased()
                raise
            finally:
                self._cache.pad_rows_to_longest()
                if store := self._cache.evicting:
                    store.resume()
                if self._cache.states:
                    self._cache.states.forget_blocks()
        if self._streamer is not None:
            self._streamer.end()
        sequences = self._transcript.sequences().to(self._prompt.device, copy=True)
        if not self._config.return_dict_in_generate:
            return sequences
        extras = self._transcript.records() | {CACHE_KEYWORD: self._cache}
        return GenerateDecoderOnlyOutput(sequences=sequences, **extras)

    @property
    def _branches(self) -> bool:
        """A recurrent state cannot branch, and a model must take each token's position from us."""
        is_sequential = self._cache.states or (self._picker and self._picker.reads_ids)
        return bool(self._model._accel.anatomy.follows_positions and not is_sequential)

    def _read_prompt(self) -> None:
        output = self._model._prefill(self._prompt, self._config, self._inputs)
        self._prompt_lengths = list(self._cache.store.lengths)
        # Transformers makes no positions for a wrapped forward, and the model then counts columns.
        self._first_positions = [self._cache.get_seq_length()] * len(self._rows)
        if (positions := self._inputs.get("position_ids")) is not None:
            self._first_positions = (positions[:, -1] + 1).expand(len(self._rows)).tolist()
        blocks, trees = dict.fromkeys(self._rows, (0,)), dict.fromkeys(self._rows, Tree())
        write = self._writer(output.logits[:, -1], blocks, trees)[0]
        for row in self._rows:
            write(row, row, 0)
        self._send_hidden_states(dict.fromkeys(self._rows))

    def _send_hidden_states(self, paths: Mapping[int, Sequence[int] | None]) -> None:
        """Sends the accepted slots' hidden states to the drafter. None is a whole prompt."""
        if reader := self._controller.reader:
            features = self._aux_hidden.take()
            for row, path in paths.items():
                accepted = features[row] if path is None else along(features[row], path)
                reader.observe(row, len(self._contexts[row]) - 1 - len(accepted), accepted)

    def _round(self) -> None:
        requests = {
            row: Request(self._contexts[row], limit, self._pick_for(row))
            for row in self._rows
            if self._transcript.is_open(row) and (limit := self._draft_limit(row)) >= 0
        }
        trees = self._controller.plan(
            requests, self._branches, requests if self._sampler.is_greedy else ()
        )
        blocks = {row: [self._contexts[row][-1], *tree.tokens] for row, tree in trees.items()}
        round, masks = self._controller.round, None
        if not all(tree.is_chain for tree in trees.values()):
            masks = [trees[row].ancestors() if row in trees else [] for row in self._rows]
        futures = round.unread.ranked.flatten().to(self._model.device) if round.unread else None
        self._cache.shortcut = round.lead.shortcut if round.lead else None
        try:
            logits = self._forward(self._model, blocks, futures, masks).logits[0]
        finally:
            self._cache.shortcut = None
        write, pass_ended, digests = self._writer(logits, blocks, trees, futures, round)
        if round.unread:
            trees = {row: round.unread.resolved(tree) for row, tree in trees.items()}

        firsts = itertools.accumulate(map(len, blocks.values()), initial=0)
        try:
            for (row, tree), first in zip(trees.items(), firsts, strict=False):
                if round.recycler:
                    own = digests.reshape(len(logits), -1)[first : first + len(blocks[row])]
                    round.recycler.recycle(row, self._contexts[row], tree, own)
                tokens = accept(tree, partial(write, row, first))
                while self._transcript.is_open(row) and next(tokens, None) is not None:
                    pass
        finally:
            # Even if a streamer raises, no other branch may stay in the cache.
            written = {row: self._contexts[row][round.lengths[row] :] for row in trees}
            paths = {row: tree.path(written[row]) for row, tree in trees.items()}
            if masks:
                self._cache.keep_paths([paths.get(row, ()) for row in self._rows])
        self._controller.learn(written, pass_ended)
        self._send_hidden_states(paths)
        self._sampler.forget(self._transcript.released)
        self._keep_stored([count - 1 for count in self._transcript.written])

    def _draft_limit(self, row: int) -> int:
        """The most tokens to draft for a row. Negative if it must wait for the other rows."""
        transcript = self._transcript
        written = transcript.written[row]
        # A row leads by at most one block, which bounds the stored noise and keeps rollback exact.
        is_free = transcript.ends_are_known and self._sampler.is_greedy
        lead = 0 if is_free else written - transcript.released
        to_context = self._model._accel.model_spec.context - self._first_positions[row] - written
        to_end = transcript.max_steps - written - 1
        # An eviction waits until no token of the row can be rolled back.
        if lead and (store := self._cache.evicting) and store.is_due(row):
            return -1
        # A recurrent layer can only undo its last block.
        if lead and self._cache.states:
            return -1
        return self._cache.draft_limit(row, MAX_DECODE_TOKENS - lead, min(to_end, to_context))

    def _writer(
        self,
        logits: torch.Tensor,
        blocks: Mapping[int, Sequence[int]],
        trees: Mapping[int, Tree],
        futures: torch.Tensor | None = None,
        round: Round | None = None,
    ) -> tuple[Callable[[int, int, int], int], Instant, np.ndarray]:
        """For `logits` `[slots, vocabulary]`: `_write`, when the pass ended, and flat digests."""
        logits, unread = logits.to(self._prompt.device), None
        digests = [round.recycler.digest(logits).flatten()] if round and round.recycler else []
        chosen_by = round.trusting(logits) if round else logits
        if futures is not None:
            futures, unread = futures.to(logits.device), self._controller.unread
        if not self._picker:
            ended = self._controller.clock()
            if unread:
                unread.read()
            found = digests[0].cpu().numpy() if digests else np.zeros(0, np.int32)
            return partial(self._write, logits, chosen_by), ended, found
        depths = {row: tree.depths() for row, tree in trees.items()}
        picks, scores = self._picker.pick(
            chosen_by, blocks, depths, self._transcript.written, futures
        )
        # Before the read, so that this event needs no wait of its own.
        ended, wanted = self._controller.clock(), [picks.int(), *digests]
        tokens = unread.read(*wanted) if unread else torch.cat(wanted).tolist()

        def write(row: int, first: int, slot: int) -> int:
            return self._commit(row, checked(tokens[first + slot]), logits, scores, first + slot)

        return write, ended, np.array(tokens[len(picks) :], np.int32)

    def _write(
        self, logits: torch.Tensor, chosen_by: torch.Tensor, row: int, first: int, slot: int
    ) -> int:
        """Commits the target's own token for a slot of the block that starts at `logits[first]`."""
        cell, is_same = slice(first + slot, first + slot + 1), chosen_by is logits
        logits = logits[cell].float()
        scores = logits if is_same else chosen_by[cell]
        for processor in self._processors[row]:
            scores = processor(self._transcript.row_ids(row), scores)
        token = self._sampler.pick(row, self._transcript.written[row], scores[0])
        return self._commit(row, token, logits, scores, 0)

    def _commit(
        self, row: int, token: int, logits: torch.Tensor, scores: torch.Tensor, slot: int
    ) -> int:
        self._contexts[row].append(token)
        self._transcript.append(row, token, logits, scores, slot)
        return token

    def _pick_for(self, row: int) -> Pick | None:
        if self._sampler.is_greedy:
            return None
        step, temperature = self._transcript.written[row], self._config.temperature or 1.0
        return Pick(self._sampler, row, step, temperature)

    def _stored(self) -> list[int]:
        """How many of each row's new tokens are in the cache."""
        lengths = zip(self._cache.store.lengths, self._prompt_lengths, strict=True)
        return [length - prompt for length, prompt in lengths]

    def _starts(self) -> list[int]:
        """The position of each row's next token."""
        return [first + n for first, n in zip(self._first_positions, self._stored(), strict=True)]

    def _keep_stored(self, most: Sequence[int]) -> None:
        counts = zip(self._prompt_lengths, self._stored(), most, strict=True)
        self._cache.truncate([prompt + min(now, limit) for prompt, now, limit in counts])

    def _drop_unreleased(self) -> None:
        """After a failure, the cache keeps no token that the caller has not been given."""
        most = max(0, self._transcript.released - 1)
        lengths = zip(self._cache.store.lengths, self._prompt_lengths, strict=False)
        wanted = [min(length, prompt + most) for length, prompt in lengths]
        if wanted and self._cache.can_roll_back(wanted):
            self._cache.truncate(wanted)

    def _forward(
        self,
        module: Any,
        blocks: Mapping[int, Sequence[int]],
        futures: torch.Tensor | None = None,
        trees: Trees | None = None,
    ) -> Any:
        rows = [blocks.get(row, ()) for row in self._rows]
        are_given = self._inputs.get("position_ids") is not None
        return forward_ragged(module, self._cache, rows, self._starts(), are_given, futures, trees)

    def _align_cache(self) -> None:
        """Makes the cache match plain decoding's: every column but the last, including padding."""
        wanted = self._transcript.sequences()[:, self._transcript.start : -1].tolist()
        self._keep_stored([len(tokens) for tokens in wanted])
        if store := self._cache.evicting:
            ends = zip(self._prompt_lengths, self._transcript.written, strict=True)
            for row, (prompt, written) in enumerate(ends):
                store.finish(row, prompt + written)
        while blocks := {
            row: block
            for row, stored in enumerate(self._stored())
            if (block := wanted[row][stored : stored + MAX_DECODE_TOKENS])
        }:
            self._forward(self._model._accel.body, blocks)
