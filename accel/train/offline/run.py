"""From a model to a drafter's folder: write answers, train, export."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from accel.config.recipe import WRITING_SHARE, Recipe
from accel.data.samples import Sample, read_data
from accel.errors import AccelError
from accel.hf.answers import batch_size
from accel.hf.generation import with_plain_generation
from accel.hf.loading import load_exact
from accel.hf.trial import check_layers
from accel.io import adapter_files, drafter_files, staging
from accel.io.checkpoint import Checkpoint
from accel.io.drafter_files import DrafterFiles
from accel.io.json_files import read_json
from accel.probe.configs import text_config
from accel.resolve import locate
from accel.runtime.ranks import joined
from accel.train import design
from accel.train.offline import kinds, questions, speed_up, writing
from accel.train.offline.workspace import Saved, Workspace, digest, locked
from accel.utils.progress import Progress, silent
from drafters.self_drafting import ADAMTP, SELF_DRAFTERS
from drafters.train.loop import PIECE_ANCHORS, Loop, from_first_rank
from drafters.train.metrics import DraftMetrics, draft_metrics
from drafters.train.trainer import frequent_tokens

MAX_PROMPT_TOKENS = 1024
# With a budget of steps, each anchor is trained on about this often.
EPOCHS = 2
SAVE_SECONDS = 60.0
# Progress reports use only a few held-out answers, since they take from the training time.
REPORTS, REPORTED_ANSWERS = 5, 12


def train_drafter(
    source: str,
    output: Path,
    recipe: Recipe,
    data: str | None = None,
    work: Path | None = None,
    overwrite: bool = False,
    device: str | None = None,
    dtype: str | None = None,
    progress: Progress = silent,
    note: Callable[[str], None] = lambda message: None,
    data_field: str | None = None,
) -> speed_up.Comparison | None:
    """Under torchrun, only the first rank writes the folder and returns the speed-up."""
    output = output.expanduser().resolve()
    _check_destination(output, overwrite)
    folder = work.expanduser().resolve() if work else output.with_name(output.name + ".work")
    if folder.is_relative_to(output):
        raise AccelError("--work must lie outside the drafter's folder")
    samples = read_data(data, data_field)
    target, _ = locate(source)
    target.require_tokenizer()
    start = design.find_start(recipe, target)
    if flag := kinds.needs_layers(recipe):
        check_layers(target.anatomy, flag)
    if recipe.method == ADAMTP and recipe.lora_rank:
        adapter_files.require_peft("--lora-rank")

    with joined(device, folder) as (rank, ranks, place), locked(folder, rank):
        if rank:
            progress, note = silent, lambda message: None
        model = with_plain_generation(load_exact(target, place, dtype), target.tokenizer)
        recipe = design.resolved(recipe, model.device, start.shape if start else None)
        kind: kinds.Kind = (
            kinds.SelfKind(target, model, recipe, are_shared=work is not None)
            if recipe.method in SELF_DRAFTERS
            else kinds.BlockKind(target, model, recipe, start)
        )
        run = _Run(target, model, recipe, kind, start, rank, ranks, progress, note)
        workspace = run.write_answers(samples, folder)
        with closing(run.new_trainer(workspace)) as trainer:
            origin = run.train(trainer, workspace)
        if not rank:
            origin["data"] = Path(data).name if data else None
            is_private = bool(data or (start and start.is_private))
            old = partial(_replaceable, output, overwrite)
            with staging.staged_folder(output, old, drafter_files.CONFIG, is_private) as stage:
                kind.write(stage, origin)
            if is_private:
                staging.make_private(output)
        held_out = [e.tokens[: e.prompt_length].tolist() for e in workspace.held_out.examples]
        workspace.clear(keep_answers=work is not None)
    return (
        None
        if rank
        else speed_up.measure(model, target, output, held_out, run.answer_tokens, progress)
    )


def _check_destination(output: Path, overwrite: bool) -> None:
    staging.clear_leftovers(output)
    if output.is_file() or staging.names_in(output):
        if not drafter_files.is_ours(output):
            raise AccelError(f"{output} exists and is not a drafter of accel's, so it is kept")
        if not overwrite:
            raise AccelError(f"{output} already holds a drafter; pass --overwrite to replace it")
    staging.check_writable(output)


def _replaceable(output: Path, overwrite: bool) -> tuple[str, ...]:
    if not (overwrite and drafter_files.is_ours(output)):
        return ()
    # An adapter that a user has put beside a drafter is theirs.
    origin = read_json(output / drafter_files.CONFIG)["accel"]
    has_lora = isinstance(origin, dict) and origin.get("has_lora")
    return drafter_files.FILES + ((adapter_files.CONFIG, adapter_files.WEIGHTS) if has_lora else ())


@dataclass
class _Run:
    """One rank's part of a training run. `recipe` is resolved."""

    target: Checkpoint
    model: Any
    recipe: Recipe
    kind: kinds.Kind
    start: DrafterFiles | None
    rank: int
    ranks: int
    progress: Progress
    log: Callable[[str], None]

    @property
    def answer_tokens(self) -> int:
        return min(self.recipe.answer_tokens, self.target.model_spec.context // 2)

    def write_answers(self, samples: Sequence[Sample], folder: Path) -> Workspace:
        recipe, target, layer_ids = self.recipe, self.target, self.kind.layer_ids
        most = min(MAX_PROMPT_TOKENS, target.model_spec.context - self.answer_tokens)
        seed = recipe.answer_seed or 0
        held_out, training = questions.split(target.tokenizer, samples, recipe.built_in, most, seed)
        size = batch_size(self.model, 2 * self.answer_tokens)
        answers = {
            "model": (target.fingerprint(), str(self.model.dtype), layer_ids, size),
            "chat template": drafter_files.template_fingerprint(target),
            "data": (digest([asdict(sample) for sample in samples]), recipe.built_in),
            "seed": seed,
            "answer length": self.answer_tokens,
            "number of processes": self.ranks,
        }
        workspace = Workspace(folder, self.rank, answers, asdict(recipe))
        if workspace.answers.files:
            self.log(f"Going on from {workspace.answers.tokens:,} tokens of answers in {folder}")
        # A resumed training must see exactly the examples that it began with.
        if from_first_rank(workspace.has_state):
            return workspace

        fill = partial(writing.fill, self.model, layer_ids, self.answer_tokens)
        if not self.rank:
            unlimited = writing.Budget(math.inf, math.inf, math.inf)
            fill(workspace.held_out, writing.batched(iter(held_out), size), unlimited, 0, silent)
        batches = itertools.islice(writing.batched(training, size), self.rank, None, self.ranks)
        fill(
            workspace.answers, batches, self._writing_budget(workspace, folder), seed, self.progress
        )
        return workspace

    def _writing_budget(self, workspace: Workspace, folder: Path) -> writing.Budget:
        recipe, tokens, seconds = self.recipe, math.inf, math.inf
        if recipe.tokens:
            tokens = recipe.tokens / self.ranks
        elif recipe.steps:
            tokens = recipe.steps * (recipe.batch or 1) * PIECE_ANCHORS / EPOCHS
        else:
            seconds = max(1e-3, WRITING_SHARE * recipe.seconds - workspace.held_out.seconds)
        store_gb = design.store_gb(recipe, folder, workspace.answers.nbytes * self.ranks)
        room = store_gb * 1e9 - workspace.held_out.nbytes * self.ranks
        if room <= 0:
            raise AccelError(f"--store-gb {store_gb:g} is too little for the held-out answers")
        return writing.Budget(tokens, seconds, room / self.ranks)

    def train(self, trainer: Loop, workspace: Workspace) -> dict[str, Any]:
        recipe, spent = self.recipe, 0.0
        if saved := from_first_rank(workspace.load()):
            trainer.resume(saved.state, saved.steps)
            spent = saved.seconds
            self.log(f"Going on from step {saved.steps:,}")
        seconds = recipe.training_seconds(workspace.answers.seconds + workspace.held_out.seconds)
        started, saved_at, reports = time.perf_counter() - spent, spent, None
        losses: list[float] = []
        while True:
            spent = time.perf_counter() - started
            done = trainer.steps / recipe.steps if recipe.steps else spent / seconds
            done = from_first_rank(done)
            self.progress("Training", min(100, int(100 * done)), 100)
            if done >= 1 and trainer.steps:
                break
            is_due, reports = reports != int(done * REPORTS), int(done * REPORTS)
            if not self.rank and (is_due or spent - saved_at > SAVE_SECONDS):
                workspace.save(Saved(trainer.state(), trainer.steps, saved_at := spent))
            if is_due and losses:
                self._report(trainer, workspace, losses)
            losses.append(trainer.step(min(done, 0.999)))
        origin: dict[str, Any] = {"recipe": asdict(recipe), "steps": trainer.steps}
        origin["processes"] = self.ranks
        origin["answer_tokens"] = workspace.answers.tokens
        origin["recipe"]["init"] = self.start and self.start.folder.name
        self._report(trainer, workspace, losses)
        metrics = draft_metrics(trainer.scorer, workspace.held_out.examples)
        origin["held_out_tokens_per_pass"] = round(metrics.tokens_per_pass, 3)
        self.log(_details(metrics))
        return origin

    def new_trainer(self, workspace: Workspace) -> Loop:
        count, examples = self.recipe.vocabulary, workspace.answers.examples
        if not examples:
            raise AccelError("--store-gb leaves no room for any answer")
        vocabulary, ids = text_config(self.target.config).vocab_size, None
        if count and count < vocabulary:
            ids = from_first_rank(frequent_tokens(examples, count, vocabulary))
        return self.kind.new_trainer(examples, ids if ids is None else ids.to(self.model.device))

    def _report(self, trainer: Loop, workspace: Workspace, losses: list[float]) -> None:
        examples = workspace.held_out.examples
        stride = 1 + len(examples) // (REPORTED_ANSWERS + 1)
        tokens = trainer.scorer.tokens_per_pass(examples[::stride])
        loss = f"loss {sum(losses) / len(losses):.2f}, " if losses else ""
        self.log(f"Step {trainer.steps:,}: {loss}{tokens:.2f} tokens per pass on held-out prompts")
        losses.clear()


def _details(metrics: DraftMetrics) -> str:
    slots = ", ".join(f"{share:.0%}" for share in metrics.slots)
    text = f"On all held-out prompts, {metrics.tokens_per_pass:.2f} tokens per pass. "
    text += f"Each slot is right, if the earlier ones are, in {slots} of the drafts"
    if metrics.harmful_edits is not None:
        harmful, helpful = metrics.harmful_edits, metrics.helpful_edits
        text += f"; {harmful:.0%} of the edits harm, and {helpful:.0%} help"
    if metrics.gates:
        text += f"; the gates are {', '.join(f'{gate:.0%}' for gate in metrics.gates)} open"
    return text
