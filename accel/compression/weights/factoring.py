"""Low-rank layers: chooses each matrix's rank, and packs it as two factors.

Matrices that read one input are factored as one, so they share the right factor. Each output counts
by its sensitivity, which makes a factoring's loss an estimate of its KL.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from accel.compression.weights.dataflow import dataflow_of
from accel.compression.weights.dense_checkpoint import DenseCheckpoint
from accel.compression.weights.products import dense_product
from accel.compression.weights.recipe import PackedMatrix, Recipe, UnpackableError
from accel.compression.weights.sensitivity import Sensitivity, sensitivities, spread
from accel.compression.weights.streamed import Call, StreamedModel
from accel.compression.weights.workspace import Workspace, writing_in
from accel.errors import AccelError, warn
from accel.io.packing_config import DENSE, RIGHT, MatrixConfig
from accel.utils.progress import Progress
from quant.grids import Grid
from quant.methods.base import StoredMatrix
from quant.methods.low_rank import DEFAULT_METHOD, LOW_RANK_METHODS, allotment, rounding, whitened
from quant.moments import Moment, damped

# The rows of text that go through a backward pass.
SENSITIVITY_ROWS = 8
# The spectra are taken on one in so many rows of the text, and on no fewer than those.
SPECTRUM_STRIDE, SPECTRUM_BATCH = 4, 4
# Every output counts for this share of its matrix's mean more, since other text needs other ones.
SENSITIVITY_DAMPING = 0.1


class Factoring:
    """Checks the share when it is made. `measure` comes before `pack`."""

    def __init__(self, source: DenseCheckpoint, recipe: Recipe) -> None:
        self._source, self._recipe, anatomy = source, recipe, source.checkpoint.anatomy
        siblings = dataflow_of(anatomy, set(source.linears)).siblings
        # By the name of the first of each.
        self._groups = {names[0]: names for names in siblings.values()}
        self._shapes = {
            name: (sum(anatomy.matrices[x][0] for x in names), anatomy.matrices[name][1])
            for name, names in self._groups.items()
        }
        total = sum(outputs * inputs for outputs, inputs in self._shapes.values())
        least = sum(allotment.choices(*shape)[0].parameters for shape in self._shapes.values())
        self._budget = (recipe.low_rank or 1) * total
        if not 0 < least <= self._budget:
            raise AccelError(
                f"low_rank={recipe.low_rank} is too small for {source.checkpoint.name}: ranks are "
                f"multiples of {allotment.RANK_STEP}, so its layers keep at least "
                f"{-(-100 * least // total) if total else 100}% of their parameters"
            )
        if anatomy.experts:
            warn("the experts stay whole: low_rank applies to the layers' other matrices")

    def measure(
        self,
        text: torch.Tensor,
        workspace: Workspace,
        place: tuple[torch.device, torch.dtype],
        progress: Progress,
    ) -> None:
        """Finds the ranks on `text` `[rows, tokens]`, unless `workspace` has them."""
        streamed = StreamedModel(self._source, *place)
        if not (weights := workspace.load("sensitivities")):
            names = [name for names in self._groups.values() for name in names]
            rows, shown = (
                spread(text, SENSITIVITY_ROWS),
                partial(progress, "Measuring sensitivity"),
            )
            with writing_in(workspace.folder):
                found = sensitivities(self._source, streamed, names, rows, workspace.folder, shown)
            weights = {name: _row_weights(found, names) for name, names in self._groups.items()}
            workspace.save("sensitivities", weights)
        self._weights = weights
        if not (spectra := workspace.load("spectra")):
            rows = spread(text, max(SENSITIVITY_ROWS, len(text) // SPECTRUM_STRIDE))
            workspace.save("spectra", spectra := self._spectra(streamed, rows, progress))
        self._ranks = allotment.allot(self._shapes, spectra, self._budget)

    def _spectra(
        self, streamed: StreamedModel, text: torch.Tensor, progress: Progress
    ) -> dict[str, torch.Tensor]:
        spectra: dict[str, torch.Tensor] = {}
        wanted = {name for name, shape in self._shapes.items() if allotment.choices(*shape)[0].rank}

        def visit(name: str, calls: dict[int, Call]) -> Callable[[int, Call], torch.Tensor] | None:
            if name in wanted and name not in spectra:
                moment = Moment(self._shapes[name][1], streamed.device)
                for call in calls.values():
                    moment.add(call.x)
                if not (mean := moment.mean()).isfinite().all():
                    raise UnpackableError(f"the model's activations before {name} are not finite")
                weighted = self._joined(name).to(mean) * self._weights[name].to(mean)
                spectra[name] = whitened.spectrum(weighted, damped(mean)).cpu()
                progress("Choosing ranks", len(spectra), len(wanted))
            if len(spectra) == len(wanted):
                return None
            product = dense_product(self._source, name, streamed.device, streamed.dtype)
            return lambda index, call: product(call)

        progress("Choosing ranks", 0, len(wanted))
        streamed.in_lockstep(text.split(SPECTRUM_BATCH), visit)
        return spectra

    def pack(
        self,
        source: DenseCheckpoint,
        names: Sequence[str],
        moment: torch.Tensor,
        dense: torch.Tensor | None,
    ) -> dict[str, PackedMatrix]:
        """As `Recipe.pack`. A right factor is one more matrix in the result."""
        if not (rank := self._ranks.get(leader := names[0])):
            return self._stored(names, moment, dense)
        dense = (self._joined(leader) if dense is None else dense).to(moment)
        method = LOW_RANK_METHODS[self._recipe.low_rank_method or DEFAULT_METHOD]
        weights, metric = self._weights[leader].to(moment), damped(moment)
        left, right = method(dense * weights, metric, rank)
        left, right = rounding.balanced(left / weights, right, metric)

        first = self._stored([leader], moment, right)[leader]
        rounded = _values_of(first).to(moment)
        left = rounding.corrected(left, right, rounded, metric)
        packed = {
            name: PackedMatrix(replace(entry, right=leader + RIGHT), tensors)
            for name, (entry, tensors) in self._stored(
                names, rounded @ moment @ rounded.T, left
            ).items()
        }
        return packed | {leader + RIGHT: first}

    def _joined(self, leader: str) -> torch.Tensor:
        return torch.cat([self._source.matrix(name) for name in self._groups[leader]])

    def _stored(
        self, names: Sequence[str], moment: torch.Tensor, dense: torch.Tensor | None
    ) -> dict[str, PackedMatrix]:
        """In the layers' format, or else in the source's dtype."""
        source = self._source
        if self._recipe.weights or (dense is None and len(names) == 1):
            return self._recipe.pack(source, names, moment, dense)
        dense = self._joined(names[0]) if dense is None else dense
        dense = dense.to("cpu", source.matrix(names[0]).dtype)
        if not dense.isfinite().all():
            raise UnpackableError(f"the factors of {names[0]} do not fit in {dense.dtype}")
        sizes = [source.shape(name)[0] for name in names] if len(names) > 1 else [len(dense)]
        return {
            name: PackedMatrix(MatrixConfig(DENSE, *part.shape), {"weight": part.clone()})
            for name, part in zip(names, dense.split(sizes), strict=True)
        }


def _row_weights(found: dict[str, Sensitivity], names: Sequence[str]) -> torch.Tensor:
    """`[all outputs, 1]`, the factors that turn these matrices' squared errors into KL."""
    parts = (found[name].outputs for name in names)
    joined = torch.cat([x + SENSITIVITY_DAMPING * x.mean() for x in parts])
    if not joined.isfinite().all():
        raise UnpackableError(f"the model's gradients at {names[0]} are not finite")
    return joined.clamp(min=max(1e-6 * float(joined.max()), 1e-20)).sqrt()[:, None]


def _values_of(matrix: PackedMatrix) -> torch.Tensor:
    """`[outputs, inputs]`. A nested format is read at its widest."""
    (entry, tensors), place = matrix, (torch.device("cpu"), torch.float32)
    if not (kind := entry.format):
        return tensors["weight"]
    stored_widths = (bits for bits in kind.widths if tensors.keys().isdisjoint(kind.unread(bits)))
    grid = Grid(entry.bits or min(stored_widths), entry.group, entry.unit, entry.centre or 0)
    shape = (entry.outputs, entry.inputs)
    given = (shape, range(shape[0]), range(shape[1]), grid, lambda name, *_: tensors[name])
    return kind.read(StoredMatrix(*given, *place, bool(entry.rotated))).dense()
