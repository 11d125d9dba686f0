"""Our speculative algorithm for SGLang: draft, verify in one pass, accept."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, check_cuda_graph_backend
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode
from sglang.srt.runtime_context import get_observability, get_parallel, get_schedule, get_spec
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.dflash_info import DFlashVerifyInput
from sglang.srt.speculative.draft_worker_common import make_draft_input_v2
from sglang.srt.speculative.spec_registry import CustomSpecAlgo

from accel.compression.parts import open_bundle
from accel.compression.stages.draft import DraftPart
from accel.config.draft import SHARED
from accel.hf.graphs.drafter import DraftGraphs
from accel.hf.loading import small_model_source
from accel.hf.self_drafts.finding import NewRunner
from accel.io.drafter_files import DrafterFiles
from accel.resolve import locate
from accel.runtime import draft_sources
from accel.sglang.backend import Backend as OurBackend
from accel.sglang.drafts import budget, reserving, self_drafts, shared_tables
from accel.sglang.drafts.ahead import AheadDrafting
from accel.sglang.drafts.blocks import Accepted, Blocks, Grid
from accel.sglang.drafts.drafting import Drafting, HostDrafting, Limits, Listener, rows_of
from accel.sglang.drafts.learning import Learning
from accel.sglang.drafts.metrics import Metrics
from accel.sglang.drafts.verify import Verification, needs_grid
from accel.sglang.drafts.widths import Widths, graph_widths
from accel.sglang.plan import Plan
from accel.sglang.recurrent import states
from drafters.base import Shortcut, Source
from drafters.block_drafter.drafting import BlockSource
from kvcache.trees import Trees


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
    trees: Trees | None = None
    shortcut: Shortcut | None = None


class Worker(BaseSpecWorker):
    drafting: Drafting[Any]

    def __init__(self, server_args: Any, gpu_id: int, nccl_port: int, target_worker: Any) -> None:
        super().__init__()
        self._target_worker, self._draft_worker = target_worker, None
        self.model_runner, self.device = target_worker.model_runner, target_worker.device
        self.speculative_num_draft_tokens = get_spec().speculative_num_draft_tokens
        plan = Plan.inherited()
        assert plan
        self._records_experts = server_args.enable_return_routed_experts
        self._plan, self._is_first = plan, get_parallel().tp_group.is_first_rank
        self._drafter: Source | None = None
        self._learning: Learning | None = None
        self._widths: Widths | None = None
        model, has_blocks = self.model_runner.model, plan.aux_layers and not plan.self_drafting
        self._tables = shared_tables.tables(model) if has_blocks else None
        if self._tables and self._is_first and plan.drafter:
            self._drafter = self.load_drafter(DrafterFiles.find(plan.drafter))
        if plan.self_drafting:
            self._drafter = self_drafts.source_for(plan, model, self._is_first, self._new_runner)
        if self._tables and self._is_first and plan.learning:
            config = self.model_runner.model_config.hf_config
            self._learning = Learning(
                plan.learning, plan.aux_layers or (), self._tables, config, self.load_drafter
            )
        self._draft_model = (
            self._load_draft_model() if plan.draft_model and self._is_first else None
        )
        self._capture_mode = CaptureHiddenMode.FULL if plan.captures_hidden else None
        self._metrics = Metrics() if get_observability().enable_metrics else None

    def alloc_memory_pool(self, *args: Any, **kwargs: Any) -> None:
        """The drafter's budget is known by now."""
        super().alloc_memory_pool(*args, **kwargs)
        self.drafting = self.new_drafting(runs_ahead=not self._plan.is_cpu)

    def init_cuda_graphs(self) -> None:
        if not self._plan.is_cpu:
            self._widths = Widths(self.model_runner, self.drafting.limits.widths)

    def load_drafter(self, files: DrafterFiles) -> BlockSource:
        assert self._tables
        source = draft_sources.load_drafter(files, *self._tables)
        source.new_runner = self._new_runner
        return source

    @property
    def _new_runner(self) -> NewRunner:
        has_none = self._plan.is_cpu or check_cuda_graph_backend(Phase.DECODE, Backend.DISABLED)
        return None if has_none else DraftGraphs

    def _load_draft_model(self) -> Any:
        """It runs in the transformers host, whole on the first rank."""
        plan, device = self._plan, next(self.model_runner.model.parameters()).device
        has_graphs = not check_cuda_graph_backend(Phase.DECODE, Backend.DISABLED)
        found, vocabulary = (
            locate(str(plan.methods.draft)),
            self.model_runner.model_config.vocab_size,
        )
        return small_model_source(*found, vocabulary, device, None, has_graphs)

    def new_drafting(self, runs_ahead: bool) -> Drafting[Any]:
        plan, widest, ranks = self._plan, self.speculative_num_draft_tokens, get_parallel().tp_group
        limits = Limits(
            widths=graph_widths(widest) if runs_ahead else range(1, widest + 1),
            context=self.model_runner.model_config.context_len,
            evicts=bool(plan.methods.eviction),
            requests=budget.most_requests(plan),
            drafter_rows=reserving.rows_for(self.model_runner.model),
            vocabulary=self.model_runner.model_config.vocab_size,
        )
        drafter: Source | None = self._drafter
        if self._draft_model:
            held, rows = budget.DRAFT_MODEL_TOKENS, limits.drafter_rows
            drafter = partial(self._draft_model, most_held=held, most_rows=rows)
        part = DraftPart.of(open_bundle(plan.bundle) if plan.bundle and self._is_first else None)
        is_shared = plan.methods.draft_memory == SHARED
        table = part.table if part else None
        sources = draft_sources.sources(plan.methods.draft, drafter, table, is_shared)
        device, overlaps = torch.device(self.device), get_schedule().launches_before_result
        drafting: Drafting[Any] = (
            AheadDrafting(sources, limits, ranks, device, overlaps)
            if runs_ahead
            else HostDrafting(sources, limits, ranks)
        )
        drafting.lend(partial(self_drafts.lent_pages, self.model_runner))
        return drafting

    def clear_cache_pool(self) -> None:
        self.drafting.keep_only(())

    def forward_batch_generation(
        self, batch: Any, on_publish: Any = None, pp_proxy_tensors: None = None
    ) -> Any:
        self.drafting.begin_step()
        if self._learning:
            self._learning.share_cores()
        result = self._prefill(batch) if batch.forward_mode.is_extend() else self._round(batch)
        if self._metrics and self._learning:
            self._metrics.record_learning(self._learning)
        if on_publish is not None:
            on_publish(result.new_seq_lens)
        return result

    @property
    def _takes_trees(self) -> bool:
        """A hybrid has another backend around ours. Routed experts are recorded by position."""
        is_ours = isinstance(self.model_runner.attn_backend, OurBackend)
        return is_ours and not self._records_experts

    def _prefill(self, batch: Any) -> Any:
        self.drafting.restart(batch.reqs)
        result = self.target_worker.forward_batch_generation(
            batch, capture_hidden_mode=self._capture_mode
        )
        features = self._pop_features(result)
        self.drafting.read_prompts(batch.reqs, batch.prefix_lens, batch.extend_lens, features)
        if self._learning and features is not None:
            self.drafting.later(self._learning.copy_prefill(batch, features))
        if self._metrics:
            self._metrics.record_pool(self.model_runner.token_to_kv_pool)
        result.new_seq_lens = batch.seq_lens
        result.next_draft_input = make_draft_input_v2(
            bonus_tokens=result.next_token_ids, new_seq_lens=batch.seq_lens
        )
        return result

    def _round(self, batch: Any) -> Any:
        if self._learning:
            self._learning.between_rounds(rows_of(batch.reqs), self.drafting)
        latest, branches = batch.spec_info.bonus_tokens, self._takes_trees and not needs_grid(batch)
        blocks = self.drafting.plan(batch.reqs, batch.seq_lens, latest, branches)
        verification = Verification(self.target_worker, batch, blocks)
        with self._widths.running(blocks.width) if self._widths else nullcontext():
            result = self._verify(batch, blocks)
            features, output = self._pop_features(result), result.logits_output
            # They copy the logits before the sampler overwrites them.
            listeners = self._listeners(features, output.next_token_logits)
            self.drafting.read_logits(output.next_token_logits)
            accepted = verification.accept(output, self.drafting.trusting)
            if blocks.trees:
                self.model_runner.attn_backend.keep_paths(blocks.paths)
            states.commit(self.target_worker, batch, accepted.accept_lens, blocks.width)
        written = Accepted(accepted.tokens, accepted.accept_lens, accepted.bonus_tokens)
        self.drafting.learn(blocks, written, features, listeners)
        return GenerationBatchResult(
            logits_output=output,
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

    def _listeners(self, features: torch.Tensor | None, logits: torch.Tensor) -> list[Listener]:
        found: list[Listener] = []
        if self._learning and features is not None:
            found += self._learning.copy_round(features, logits)
        if self._metrics and self._is_first:
            found.append(self._metrics.record_round)
        return found

    def _pop_features(self, result: Any) -> torch.Tensor | None:
        """Remove the aux hidden states `[tokens, aux_layers * hidden]` from the result."""
        if not self._capture_mode:
            return None
        features: torch.Tensor = result.logits_output.hidden_states
        result.logits_output.hidden_states = None
        return features

    def _verify(self, batch: Any, blocks: Blocks | Grid) -> Any:
        """Run the target on the blocks. The scheduler undoes the changes made to `batch`."""
        tokens, positions, owners = blocks.inputs()
        slots = batch.req_to_token_pool.req_to_token
        batch.out_cache_loc = slots[batch.req_pool_indices[owners], positions].long()
        if batch.seq_lens_cpu is not None:
            batch.seq_lens_cpu = batch.seq_lens_cpu + blocks.width
            batch.seq_lens_sum = int(batch.seq_lens_cpu.sum())
        inputs = _VerifyInput(
            draft_token=tokens,
            # Padding may lie past the context's end, where a model has no position to look up.
            positions=positions.clamp(max=self.model_runner.model_config.context_len - 1),
            draft_token_num=blocks.width,
            capture_hidden_mode=self._capture_mode or CaptureHiddenMode.NULL,
            counts=blocks.counts,
            trees=blocks.trees,
            shortcut=self.drafting.shortcut,
        )
        forward_batch, _ = inputs.prepare_for_verify(
            batch, self.target_worker, defer_metadata_init=True
        )
        return self.target_worker.forward_batch_generation(None, forward_batch, is_verify=True)
