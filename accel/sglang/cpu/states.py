"""SGLang's pool of recurrent states on a CPU, with its checkpoints and verified blocks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.configs.hybrid_arch import hybrid_gdn_config, mamba2_config, mambaish_config
from sglang.srt.layers.attention.hybrid_linear_attn_backend import HybridLinearAttnBackend
from sglang.srt.layers.attention.mamba.mamba2_metadata import ForwardMetadata

from accel.sglang.recurrent.backend import MixerBackend
from accel.sglang.recurrent.mixers import Mixer, State


class PooledMixers(MixerBackend):
    """A verify pass leaves the states as they were, and `commit` runs the accepted tokens again.

    SGLang's way, a copy of the state for each drafted token, would take far more memory traffic.
    """

    def init_forward_metadata(self, forward_batch: Any) -> None:
        mode, size = forward_batch.forward_mode, forward_batch.batch_size
        rows, tracks = forward_batch.req_pool_indices, forward_batch.mamba_track_indices
        slots = self.req_to_token_pool.get_mamba_indices(rows)
        self.forward_metadata = ForwardMetadata(
            query_start_loc=None, mamba_cache_indices=slots, mamba_track_indices=tracks
        )
        self._slots, self._tracks = slots.tolist(), [] if tracks is None else tracks.tolist()
        self._verified: list[tuple[int, Mixer, tuple[torch.Tensor, ...]]] = []
        self._is_verifying = mode.is_target_verify()
        # For each sequence: its new tokens, and after how many of them a checkpoint is due, or 0.
        self._counts, self._cuts, self._new_slots = [1] * size, [0] * size, []
        due = forward_batch.mamba_track_mask
        if self._is_verifying:
            block = forward_batch.spec_info
            counts = getattr(block, "counts", None)
            self._counts = [block.draft_token_num] * size if counts is None else counts.tolist()
        elif mode.is_extend():
            self._counts = forward_batch.extend_seq_lens_cpu
            self._new_slots = slots[forward_batch.extend_prefix_lens == 0].tolist()
            if (cuts := forward_batch.mamba_track_aligned_lens()) is not None:
                self._cuts = (cuts * due).tolist()
        elif due is not None:
            self._cuts = due.int().tolist()

    def mix(self, layer_id: int, mixer: Mixer, inputs: torch.Tensor) -> torch.Tensor:
        states, parts = self._states(layer_id), inputs.split(self._counts)
        if self._is_verifying:
            self._verified.append((layer_id, mixer, parts))
            copies = (State(*(x[slot].clone() for x in states)) for slot in self._slots)
            return torch.cat([mixer(*pair) for pair in zip(parts, copies, strict=True)])
        for slot in self._new_slots:
            for tensor in states:
                tensor[slot] = 0
        return torch.cat([self._advance(states, mixer, n, part) for n, part in enumerate(parts)])

    def commit(self, counts: list[int], cuts: list[int]) -> None:
        """Advance each sequence by the first `counts` tokens of its verified block."""
        self._cuts = cuts
        for layer_id, mixer, parts in self._verified:
            states = self._states(layer_id)
            for index, (part, count) in enumerate(zip(parts, counts, strict=True)):
                if count > 0:
                    self._advance(states, mixer, index, part[:count])
        self._verified.clear()

    def _states(self, layer_id: int) -> tuple[torch.Tensor, torch.Tensor]:
        cache = self.state_layer_cache(layer_id)
        return cache.conv[0], cache.temporal

    def _advance(
        self, states: tuple[torch.Tensor, ...], mixer: Mixer, index: int, inputs: torch.Tensor
    ) -> torch.Tensor:
        """Run the batch's sequence `index` on `inputs` `[tokens, channels]`."""
        state, cut = State(*(x[self._slots[index]] for x in states)), self._cuts[index]
        if not cut:
            return mixer(inputs, state)
        out = mixer(inputs[:cut], state)
        for tensor, own in zip(states, state, strict=True):
            tensor[self._tracks[index]] = own
        return torch.cat((out, mixer(inputs[cut:], state))) if cut < len(inputs) else out


class HybridBackend(HybridLinearAttnBackend):
    def update_mamba_state_after_mtp_verify(
        self,
        last_correct_step_indices: torch.Tensor,
        mamba_track_indices: torch.Tensor | None,
        mamba_steps_to_track: torch.Tensor | None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """All are `[requests]`. A step is an index in the block, or -1 for no checkpoint."""
        counts = (last_correct_step_indices + 1).tolist()
        cuts = [0] * len(counts)
        if mamba_track_indices is not None and mamba_steps_to_track is not None:
            cuts = (mamba_steps_to_track + 1).tolist()
        self.linear_attn_backend.commit(counts, cuts)


def wrap(original: Callable[..., Any], runner: Any, attention: Any) -> Any:
    """Around the function that joins an attention backend with one for the recurrent layers."""
    config = runner.model_config
    if not (hybrid_gdn_config(config) or mamba2_config(config)):
        return original(runner, attention)
    layers = [0] if runner.is_draft_worker else mambaish_config(config).full_attention_layer_ids
    return HybridBackend(attention, PooledMixers(runner), layers)


def keep_no_draft_states(configurator: Any, **kwargs: Any) -> None:
    configurator.allocate_intermediate_ssm = False


def widen_windows(dtypes: Any, *args: Any, **kwargs: Any) -> Any:
    """SGLang rounds the convolutions' inputs to bfloat16, whatever the model's dtype."""
    return replace(dtypes, conv=torch.float32)


def has_checkpoints() -> bool:
    return True


def unpinned(tensor: torch.Tensor) -> torch.Tensor:
    """The scheduler pins its checkpoint masks without asking the platform."""
    return tensor
