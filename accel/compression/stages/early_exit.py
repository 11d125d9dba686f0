"""TIDE's routers, for `early_exit="tide"` and `draft="tide"`."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field

from accel.compression.stage import Part, Report, Stage, listed
from accel.config.draft import TIDE
from accel.config.early_exit import ExitOptions, ExitSettings
from accel.config.schema import NONE, validate
from accel.errors import AccelError, warn

if TYPE_CHECKING:
    import torch

    from accel.compression.job import Job
    from accel.io.bundle import Bundle
    from accel.io.checkpoint import Checkpoint
    from accel.runtime.observed import ExitOutcome
    from drafters.self_drafting.tide.exits import Exits, Router
    from drafters.train.examples import Example

TOKENS, MINUTES, HELD_OUT_TOKENS = 65536, 5.0, 4096
# Every so many answers is held out, until there are enough.
HELD_OUT_EVERY = 8
# The default keeps this share of the held-out tokens, so that other text keeps 98%.
AGREEMENT = 0.99
THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.93, 0.95, 0.97, 0.98, 0.99, 0.995, 0.998, 0.999, 1.0)
FITTING, CHOOSING = "Fitting routers", "Choosing the threshold"


class StageOptions(ExitOptions, total=False):
    """Early exit."""

    exit_tokens: Annotated[int | None, Field(ge=1024, le=1 << 24)]
    """How much text the routers learn from (default: 65536, or what five minutes give)."""


@dataclass(frozen=True, eq=False)
class ExitPart(Part):
    """The routers follow the layers `layer_ids`. Unless it `is_on`, they only draft.

    So do those before the layer `first_exit`: K and V that are filled from there lose too much.
    """

    name = "early_exit"

    layer_ids: Sequence[int]
    weights: Mapping[str, torch.Tensor]
    threshold: float
    first_exit: int = 0
    is_on: bool = True
    calibration: dict[str, Any] | None = None
    is_private: bool = False

    @property
    def settings(self) -> ExitSettings | None:
        return ExitSettings(self.threshold) if self.is_on else None

    def routers(self, like: torch.Tensor) -> dict[int, Router]:
        """`like` has the activations' device and dtype."""
        from drafters.self_drafting.tide.exits import routers_of

        return routers_of(self.layer_ids, self.weights, like)

    def exits(self, depth: int, like: torch.Tensor) -> Exits | None:
        from drafters.self_drafting.tide.exits import Exits

        routers = {layer: x for layer, x in self.routers(like).items() if layer >= self.first_exit}
        return Exits(routers, depth, self.threshold) if self.is_on else None

    @classmethod
    def read(cls, entry: dict[str, Any], bundle: Bundle) -> Self:
        from accel.io.scorer_files import check_finite
        from drafters.self_drafting.tide.exits import shapes

        settings, layer_ids = validate(ExitOptions, entry["settings"]), entry["layer_ids"]
        tensors, depth = bundle.tensors(cls.file(), entry["sha256"]), len(bundle.model_spec.layers)
        check_finite(tensors)
        if [n for n in range(depth - 1) if n in layer_ids] != layer_ids:
            raise ValueError(f"its routers' layer_ids are {layer_ids}")
        *_, width, hidden = tensors["down"].shape
        for name, shape in shapes(hidden, width).items():
            if tensors[name].shape != (len(layer_ids), *shape):
                raise ValueError(f"its routers' {name} has the shape {tuple(tensors[name].shape)}")
        threshold, is_on = settings["exit_threshold"], settings["early_exit"] == TIDE
        assert threshold
        rule = (threshold, int(entry["first_exit"]), is_on)
        return cls(layer_ids, tensors, *rule, entry.get("calibration"), bundle.is_private)

    @classmethod
    def find(cls, settings: ExitSettings | None, bundle: Bundle | None, model: Checkpoint) -> Self:
        """The part to run a model with, or only to draft with if there are no `settings`."""
        if not (part := cls.of(bundle)):
            raise AccelError(
                "tide needs trained routers; make a bundle with: "
                f"accel compress {model.name} -o DIR --early-exit tide"
            )
        threshold = settings.exit_threshold if settings else None
        return replace(part, threshold=threshold or part.threshold, is_on=bool(settings))

    def entry(self) -> dict[str, Any]:
        settings = {"early_exit": TIDE if self.is_on else NONE, "exit_threshold": self.threshold}
        return {
            "settings": settings,
            "layer_ids": list(self.layer_ids),
            "first_exit": self.first_exit,
            "calibration": self.calibration,
        }

    def tensors(self) -> dict[str, torch.Tensor]:
        return dict(self.weights)

    @staticmethod
    def report(described: dict[str, Any]) -> Report:
        if entry := described[ExitPart.name]:
            yield "Early exit", listed(entry["settings"])
            yield "Routers after layers", ", ".join(map(str, entry["layer_ids"]))
            yield "First exit after layer", str(entry["first_exit"])
            yield "Routers' calibration", listed(entry.get("calibration"))


class ExitStage(Stage):
    part, label, uses_data = ExitPart, TIDE, True

    def __init__(self, options: StageOptions) -> None:
        self._tokens, self._threshold = options.get("exit_tokens"), options.get("exit_threshold")
        if self._tokens and not self.is_asked(options):
            raise AccelError("exit_tokens applies to early_exit='tide'")

    @staticmethod
    def is_asked(options: StageOptions) -> bool:
        return options.get("early_exit", NONE) != NONE

    def check(self, job: Job) -> None:
        if len(job.checkpoint.model_spec.layers) < 2:
            raise AccelError("early_exit='tide' needs a model of at least two layers")
        job.check_layers(job.checkpoint.anatomy, "early_exit='tide'")

    def run(self, job: Job) -> ExitPart:
        import torch

        from accel.compression.examples import examples_for
        from drafters.self_drafting.tide import fitting
        from kvcache.eviction.training.spool import spooled
        from quant.kernels import linear
        from quant.weights import Weight

        tables, layers = job.host.target("early_exit='tide'")
        assert layers
        depth, held_out, text = len(layers.decoders), list["Example"](), list[list[int]]()
        layer_ids, best = fitting.layer_ids_for(depth), list[torch.Tensor]()
        seconds = float("inf") if self._tokens else 60 * MINUTES
        found = examples_for(
            job, self._tokens or TOKENS, seconds, "Writing text", (*layer_ids, depth - 1)
        )

        def states() -> Iterator[list[torch.Tensor]]:
            """Of the tokens that were decoded. Their best next tokens go to `best`."""
            for number, example in enumerate((x for x, _ in found if x.anchors), 1):
                is_due = number == 2 or number % HELD_OUT_EVERY == 0
                if is_due and sum(len(x.anchors) for x in held_out) < HELD_OUT_TOKENS:
                    held_out.append(example._replace(features=torch.empty(0)))
                    continue
                text.append(example.tokens.tolist())
                best.append(example.teacher_ids[1:, 0].long())
                yield [example.features[example.prompt_length :].transpose(0, 1)]

        *outputs, lasts = spooled(states())[0]
        if not held_out:
            raise AccelError("the routers have too little text; give more exit_tokens")
        tokens = torch.cat(best).to(job.host.device)
        # The whole head would take longer than all else. Other tokens hardly ever win.
        head = Weight(tables.head.rows(ids := tokens.unique()).to(tables.head.dtype))

        def predict(x: torch.Tensor) -> torch.Tensor:
            return ids[linear(layers.norm.reference(x).to(layers.norm.weight), head).argmax(1)]

        fitted = []
        for done, own in enumerate(outputs):
            job.progress(FITTING, done, len(outputs))
            fitted.append(fitting.fit(own, lasts, tokens, predict))
        job.progress(FITTING, len(outputs), len(outputs))
        weights = {name: torch.stack([router[name] for router in fitted]) for name in fitted[0]}
        part, outcome = self._calibrated(ExitPart(layer_ids, weights, 1.0), job, held_out)
        if part.threshold == 1 and not self._threshold:
            warn(
                "no router is right often enough, so no token will exit; more exit_tokens may help"
            )
        figures = {f"held_out_{name}": round(x, 4) for name, x in outcome._asdict().items()}
        return replace(
            part, calibration=job.manifest_entry(text) | {"tokens": len(tokens)} | figures
        )

    def _calibrated(
        self, part: ExitPart, job: Job, held_out: Sequence[Example]
    ) -> tuple[ExitPart, ExitOutcome]:
        """The first exit and the threshold that skip the most, of those that agree often enough.

        The model really runs, since a token that leaves also changes what later ones attend to.
        """

        @functools.cache
        def tried(first: int, threshold: float) -> tuple[ExitPart, ExitOutcome]:
            own = replace(part, first_exit=first, threshold=threshold)
            return own, job.host.try_exits(own.exits, held_out)

        def best_from(first: int) -> tuple[ExitPart, ExitOutcome]:
            at = bisect.bisect_left(
                THRESHOLDS[:-1], AGREEMENT, key=lambda x: tried(first, x)[1].agreement
            )
            return tried(first, THRESHOLDS[at])

        best = best_from(part.layer_ids[-1])
        for done, first in enumerate(part.layer_ids[-2::-1], 1):
            job.progress(CHOOSING, done, len(part.layer_ids))
            if (found := best_from(first))[1].skipped_layers <= best[1].skipped_layers:
                break
            best = found
        job.progress(CHOOSING, len(part.layer_ids), len(part.layer_ids))
        return tried(best[0].first_exit, self._threshold) if self._threshold else best
