"""The heads as a source of drafts. They keep only each row's last hidden states."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F

from drafters.base import RANKS, DeviceDrafts, Noise, Proposal, Request
from drafters.block_drafter.choosing import Chooser
from drafters.block_drafter.drafting import Runner, Tensors, padded, run_eagerly
from drafters.block_drafter.rows import ContextTokens, LastStates
from drafters.dflash.blocks import DraftColumns, TokenTable
from drafters.dflash.shape import Tables
from drafters.kernels.markov import MarkovTree
from drafters.kernels.weights import Converter
from drafters.self_drafting.adamtp.heads import Heads
from drafters.self_drafting.base import Sizes
from quant import native
from quant.kernels import linear, rms_norm
from quant.transfers import upload


class HeadsSource:
    """The weights, on the kernels. A host that has CUDA graphs sets `new_runner`."""

    new_runner: Callable[[], Runner] | None = None

    def __init__(self, heads: Heads, sizes: Sizes, tables: Tables) -> None:
        data = tables.head.data
        convert = Converter(
            data.device, heads.fc.weight.dtype if data.is_cpu else tables.head.dtype
        )
        self.sizes, self.device, self._dtype = sizes, data.device, convert.compute_dtype
        self.chooser = Chooser(heads.markov_head, tables, convert, sizes.vocabulary)
        self._fc, self._heads = convert.linear(heads.fc), convert.linear(heads.heads)
        self._trunk = [convert.mlp(part.mlp, part.norm) for part in heads.trunk]
        self._norm = convert.norm(heads.norm)

    def __call__(self) -> "HeadsDrafter":
        # Graphs outlive a batch, but two threads must not replay the same.
        run = vars(self).pop("_spare", None) or (self.new_runner or (lambda: run_eagerly))()
        weakref.finalize(drafter := HeadsDrafter(self, run), setattr, self, "_spare", run)
        return drafter

    def states(self, features: torch.Tensor, anchors: torch.Tensor) -> torch.Tensor:
        """`[n, drafts, hidden]` before the Markov head, for `anchors` `[n]` and their features."""
        h = linear(features.flatten(1).to(self._dtype), self._fc)
        embedded = self.chooser.embed(anchors)
        for mlp in self._trunk:
            h = mlp.add_to(h, torch.cat((h, embedded), 1))
        own = F.silu(linear(h, self._heads)).view(len(h), self.sizes.drafts, -1)
        return rms_norm(own.add_(h[:, None]), self._norm)


class HeadsDrafter(LastStates):
    def __init__(self, source: HeadsSource, run: Runner) -> None:
        super().__init__(source.sizes.layer_ids)
        self._source, self._run = source, run
        self._tokens: defaultdict[int, ContextTokens] = defaultdict(ContextTokens)

    def forget(self, row: int) -> None:
        super().forget(row)
        self._tokens.pop(row, None)

    @torch.inference_mode()
    def propose(self, requests: Mapping[int, Request]) -> Mapping[int, Proposal]:
        source, chooser = self._source, self._source.chooser
        if not (ready := self.ready(requests)):
            return {}
        rows = list(ready) if source.device.type == "cpu" else padded(list(ready))
        features = self.stacked(rows)
        anchors = upload([ready[row].context[-1] for row in rows], source.device)
        if chooser.markov and not native.wants_reference():
            trees = {}
            for row, states in zip(rows, source.states(features, anchors), strict=True):
                chooser.catch_up(extra := self._tokens[row], ready[row].context)
                trees[row] = MarkovTree(
                    chooser.markov, states, ready[row], extra.tensor, extra.rows
                )
            return trees
        noise = Noise.of([ready[row] for row in rows], source.sizes.drafts, source.device)

        def draft(features: torch.Tensor, anchors: torch.Tensor, *draws: torch.Tensor) -> Tensors:
            columns = _Vocabulary(chooser, anchors, source.sizes.drafts)
            own = noise and noise._replace(draws=draws[0])
            return chooser.chain(columns, source.states(features, anchors), own, RANKS)

        inputs = [features, anchors, *([noise.draws] if noise else [])]
        outputs = self._run(noise and noise.temperature, draft, inputs)
        limits = {row: request.limit for row, request in ready.items()}
        return DeviceDrafts(limits, *(part[: len(ready)] for part in outputs))


class _Vocabulary(DraftColumns):
    """The draft vocabulary, without the context's other tokens."""

    def __init__(self, chooser: Chooser, anchors: torch.Tensor, drafts: int) -> None:
        self._chooser, self._drafts = chooser, drafts
        self.anchors, self.fixed_columns = anchors, len(chooser.ids)

    @property
    def ids(self) -> torch.Tensor:
        return self._chooser.ids.expand(len(self.anchors), self._drafts, -1)

    def logits(self, states: torch.Tensor, head: TokenTable | None = None) -> torch.Tensor:
        return linear(states, self._chooser.head)[..., : self.fixed_columns]
