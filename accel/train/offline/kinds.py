"""What a run does for each kind of drafter: a block drafter, or the model's own."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

from accel.config.recipe import Recipe
from accel.hf.own_layers import layers_of
from accel.hf.runtime import runtime_of, tables_of
from accel.hf.target_kv import target_kv_after
from accel.io import drafter_files, self_drafter_files
from accel.io.checkpoint import Checkpoint
from accel.io.drafter_files import DrafterFiles
from accel.probe.configs import text_config
from accel.train import design
from drafters.dflash.shape import Tables
from drafters.self_drafting import SELF_DRAFTERS
from drafters.self_drafting.base import Sizes
from drafters.self_drafting.lora import widths_of
from drafters.self_drafting.target import Target
from drafters.train.examples import Example
from drafters.train.loop import Loop, check_examples, endless_pieces
from drafters.train.trainer import Trainer


class Kind(Protocol):
    """It takes a resolved recipe. `layer_ids` are the aux hidden states that answers must have."""

    layer_ids: tuple[int, ...]

    def new_trainer(self, examples: Sequence[Example], ids: torch.Tensor | None) -> Loop:
        """`ids` `[n]` is the draft vocabulary, if it is reduced."""

    def write(self, folder: Path, origin: dict[str, Any]) -> None:
        """Stores what the trainer has learnt."""


def needs_layers(recipe: Recipe) -> str | None:
    """The flag, if any, for which the training runs the model's layers itself."""
    if (kind := SELF_DRAFTERS.get(recipe.method)) and kind.NEEDS_LAYERS:
        return f"--method {recipe.method}"
    return "--lora-rank" if recipe.lora_rank else None


class BlockKind:
    def __init__(
        self, target: Checkpoint, model: Any, recipe: Recipe, start: DrafterFiles | None
    ) -> None:
        self._target, self._model, self._recipe, self._start = target, model, recipe, start
        self._shape = design.shape_for(target, recipe, model.device, start.shape if start else None)
        self.layer_ids = self._shape.layer_ids

    def new_trainer(self, examples: Sequence[Example], ids: torch.Tensor | None) -> Loop:
        recipe, frozen = self._recipe, tables_of(self._model)
        assert recipe.loss and recipe.learning_rate and recipe.batch
        tables = Tables(*frozen, ids, target_kv=target_kv_after(self._model, self.layer_ids))
        start = self._start.load(*frozen)[0] if self._start else None
        settings = (recipe.loss, recipe.learning_rate, recipe.batch, recipe.seed)
        self._trainer = Trainer(self._shape, tables, examples, *settings, start)
        return self._trainer

    def write(self, folder: Path, origin: dict[str, Any]) -> None:
        ids = self._trainer.scorer.tables.ids
        drafter_files.write(folder, self._trainer.trained(), ids, self._target, origin)


class SelfKind:
    """Answers that are `shared` with other runs have the hidden states that any method reads."""

    def __init__(self, target: Checkpoint, model: Any, recipe: Recipe, are_shared: bool) -> None:
        assert recipe.drafts
        self._target, self._model, self._recipe = target, model, recipe
        self._kind, config = SELF_DRAFTERS[recipe.method], text_config(target.config)
        self._layers = layers_of(model, flag) if (flag := needs_layers(recipe)) else None
        aux, own = design.layer_ids_for(config.num_hidden_layers), dict[str, Any]()
        if self._kind.NEEDS_LAYERS and self._layers:
            own = {"rank": recipe.lora_rank, "widths": widths_of(self._layers.decoders[0])}
        elif recipe.markov:
            inner, rank = (design.width(config.hidden_size, share) for share in (4 / 3, 2 / 3))
            own = {"layers": recipe.layers, "inner": inner, "rank": rank}
        sizes = (config.hidden_size, config.vocab_size, config.num_hidden_layers, recipe.drafts)
        read = () if self._kind.NEEDS_LAYERS else aux
        self._sizes = Sizes(*sizes, read, passes=recipe.passes or 1, **own)
        self.layer_ids = aux if are_shared else read

    def new_trainer(self, examples: Sequence[Example], ids: torch.Tensor | None) -> Loop:
        recipe, device = self._recipe, self._model.device
        assert recipe.loss and recipe.learning_rate and recipe.batch
        check_examples(examples)
        target = Target(Tables(*tables_of(self._model), ids), self._layers)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(recipe.seed)
            self._objective = objective = self._kind(self._sizes).to(device).objective(target)
            objective.begin(examples, recipe.loss, recipe.lora_rank or 0)
        parameters = dict(objective.to(device).named_parameters())
        settings = (recipe.learning_rate, recipe.batch, endless_pieces(examples, recipe.seed))
        return Loop(objective, objective, parameters, *settings, objective.rates)

    def write(self, folder: Path, origin: dict[str, Any]) -> None:
        objective, method = self._objective, self._recipe.method
        given = (
            objective.trained(),
            objective.tables.ids,
            self._target,
            origin | {"has_lora": bool(objective.lora)},
        )
        self_drafter_files.write(folder, method, *given)
        if objective.lora and self._layers:
            blocks = runtime_of(self._model).anatomy.blocks
            factors = {
                f"{blocks}.{index}.{name}": (first, second)
                for index, decoder in enumerate(self._layers.decoders)
                for name, first, second in objective.lora[index].by_matrix(decoder)
            }
            self_drafter_files.write_lora(folder, factors, self._target)
