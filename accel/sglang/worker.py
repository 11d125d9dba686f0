"""Our speculative algorithm for SGLang: draft, verify in one pass, accept."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode
from sglang.srt.runtime_context import get_observability, get_parallel, get_spec
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.dflash_info import DFlashVerifyInput
from sglang.srt.speculative.draft_worker_common import make_draft_input_v2
from sglang.srt.speculative.spec_registry import CustomSpecAlgo

from accel.io.drafter_files import DrafterFiles
from accel.runtime import draft_sources
from accel.sglang import aux_hidden
from accel.sglang.blocks import Blocks
from accel.sglang.drafting import Drafting, rows_of
from accel.sglang.learning import Learning
from accel.sglang.metrics import Metrics
from accel.sglang.plan import Plan
from accel.sglang.verify import verify_drafts
from drafters.train.examples import top_logits


class Algorithm(CustomSpecAlgo):
    def uses_block_verify(self) -> bool:
        return True

    def has_draft_kv(self) -> bool:
        return False

    def supports_sampling_barrier(self) -> bool:
        return True


def has_seeds(has_seed: np.ndarray, top_ks: np.ndarray) -> bool:
    """SGLang drops seeds when it speculates. Our verification reproduces seeded output."""
    return bool((has_seed & (top_ks > 1)).any())


@dataclass
class _VerifyInput(DFlashVerifyInput):
    """`counts` `[requests]` gives our backend the lengths of unpadded blocks."""

    counts: torch.Tensor | None = None


class Worker(BaseSpecWorker):
    def __init__(self, server_args: Any, gpu_id: int, nccl_port: int, target_worker: Any) -> None:
        super().__init__()
        self._target_worker, self._draft_worker = target_worker, None
        self.model_runner, self.device = target_worker.model_runner, target_worker.device
        self.speculative_num_draft_tokens = width = get_spec().speculative_num_draft_tokens
        plan, config = Plan.inherited(), self.model_runner.model_config
        assert plan
        self._is_first = get_parallel().tp_group.is_first_rank
        drafter = None
        self._learning: Learning | None = None
        tables = aux_hidden.tables(self.model_runner.model) if plan.aux_layers else None
        if tables and self._is_first and plan.drafter:
            drafter = draft_sources.load_drafter(DrafterFiles.find(plan.drafter), *tables)
        if tables and self._is_first and plan.learning:
            self._learning = Learning(
                plan.learning, plan.aux_layers or (), tables, config.hf_config
            )
        sources = draft_sources.sources(plan.methods.draft, drafter)
        evicts, is_gpu = bool(plan.methods.eviction), self.device != "cpu"
        self.drafting = Drafting(sources, width, config.context_len, evicts, is_gpu)
        self._capture_mode = CaptureHiddenMode.FULL if plan.aux_layers else None
        self._metrics = Metrics() if get_observability().enable_metrics else None
        # CUDA graphs and SGLang's backends need a fixed width. On a CPU, padding would cost time.
        self.pads = is_gpu

    def clear_cache_pool(self) -> None:
        self.drafting.keep_only(())

    def forward_batch_generation(
        self, batch: Any, on_publish: Any = None, pp_proxy_tensors: None = None
    ) -> Any:
        if self._learning:
            self._learning.share_cores()
        result = self._prefill(batch) if batch.forward_mode.is_extend() else self._round(batch)
        if self._metrics and self._learning:
            self._metrics.record_learning(self._learning)
        if on_publish is not None:
            on_publish(result.new_seq_lens)
        return result

    def _prefill(self, batch: Any) -> Any:
        self.drafting.restart(batch.reqs)
        result = self.target_worker.forward_batch_generation(
            batch, capture_hidden_mode=self._capture_mode
        )
        counts, features = batch.extend_lens, self._pop_features(result)
        self.drafting.observe(batch.reqs, batch.prefix_lens, counts, features, counts)
        if self._learning and features is not None:
            self._learning.record_prefill(batch, features)
        if self._metrics:
            self._metrics.record_pool(self.model_runner.token_to_kv_pool)
        result.new_seq_lens = batch.seq_lens
        result.next_draft_input = make_draft_input_v2(
            bonus_tokens=result.next_token_ids, new_seq_lens=batch.seq_lens
        )
        return result

    def _round(self, batch: Any) -> Any:
        lengths, latest = batch.seq_lens.tolist(), batch.spec_info.bonus_tokens.tolist()
        learning, rows = self._learning, rows_of(batch.reqs)
        if learning:
            learning.between_rounds(rows, self.drafting.controller)
        drafts = self.drafting.plan(batch.reqs, lengths, latest)
        width = self.speculative_num_draft_tokens if self.pads else None
        blocks = Blocks(latest, drafts, lengths, width, self.device)
        result = self._verify(batch, blocks)
        features = self._pop_features(result)
        # The sampler overwrites the logits.
        logits = result.logits_output.next_token_logits
        teacher = top_logits(logits) if learning and learning.is_recording else None
        accepted = verify_drafts(self.target_worker, batch, blocks, result.logits_output)
        counts, tokens = accepted.accept_lens.tolist(), accepted.tokens.tolist()
        written = [row[:count] for row, count in zip(tokens, counts, strict=True)]
        self.drafting.learn(batch.reqs, written, time.perf_counter())
        self.drafting.observe(batch.reqs, lengths, counts, features, blocks.input_counts)
        if learning and teacher and features is not None:
            learning.record_round(rows, blocks, written, features, teacher)
        if self._metrics and self._is_first:
            self._metrics.record_round(drafts, counts)
        return GenerationBatchResult(
            logits_output=result.logits_output,
            next_token_ids=accepted.tokens.flatten(),
            accept_lens=accepted.accept_lens,
            speculative_num_draft_tokens=blocks.width,
            new_seq_lens=accepted.new_seq_lens,
            next_draft_input=make_draft_input_v2(
                bonus_tokens=accepted.bonus_tokens, new_seq_lens=accepted.new_seq_lens
            ),
            can_run_cuda_graph=result.can_run_cuda_graph,
            routed_experts_output=result.routed_experts_output,
            kv_weight_version_record=result.kv_weight_version_record,
        )

    def _pop_features(self, result: Any) -> torch.Tensor | None:
        """Remove the aux hidden states `[tokens, aux_layers * hidden]` from the result."""
        if not self._capture_mode:
            return None
        features: torch.Tensor = result.logits_output.hidden_states
        result.logits_output.hidden_states = None
        return features

    def _verify(self, batch: Any, blocks: Blocks) -> Any:
        """Run the target on the blocks. The scheduler undoes the changes made to `batch`."""
        tokens, positions, owners = blocks.inputs()
        slots = batch.req_to_token_pool.req_to_token
        batch.out_cache_loc = slots[batch.req_pool_indices[owners], positions].long()
        if batch.seq_lens_cpu is not None:
            batch.seq_lens_cpu = torch.tensor(blocks.lengths) + blocks.width
            batch.seq_lens_sum = int(batch.seq_lens_cpu.sum())
        inputs = _VerifyInput(
            draft_token=tokens,
            # Padding may lie past the context's end, where a model has no position to look up.
            positions=positions.clamp(max=self.model_runner.model_config.context_len - 1),
            draft_token_num=blocks.width,
            capture_hidden_mode=self._capture_mode or CaptureHiddenMode.NULL,
            counts=None if self.pads else blocks.counts,
        )
        forward_batch, _ = inputs.prepare_for_verify(
            batch, self.target_worker, defer_metadata_init=True
        )
        return self.target_worker.forward_batch_generation(None, forward_batch, is_verify=True)
