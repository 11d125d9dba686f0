"""The llama.cpp peers that a command asks for, each in its fastest setting."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from accel.compression.model_card import OWN_TEXT
from accel.config.schema import NONE
from accel.data.samples import read_data
from accel.errors import AccelError, warn
from accel.utils.progress import Progress
from bench.core import timing
from bench.core.candidates import Candidate, layer_width
from bench.core.disk_cache import DiskCache
from bench.core.results import Row, Section
from bench.core.timing import Timed
from bench.engines.llama_cpp import binding, conversion, importance
from bench.engines.llama_cpp.engine import Library
from bench.engines.llama_cpp.files import F16, UNWEIGHTED, GgufFile, GgufFiles
from bench.engines.llama_cpp.llama_bench import LlamaBench
from bench.engines.llama_cpp.settings import FOR_DECODING, FOR_PROMPTS, Setting

# Its fastest type at 4 bits, its most used, and its most accurate for the size.
FOUR_BIT = ("Q4_0", "Q4_K_M", "IQ4_XS")
# By the bits of accel's codes, the type of the nearest size.
NEAREST = {2: "Q2_K", 3: "IQ3_XS", 4: "IQ4_XS", 6: "Q6_K", 8: "Q8_0"}
TRIAL_ROUNDS, TRIAL_TOKENS = 5, 16

Runner = Library | LlamaBench
Start = Callable[[Runner, Path, Setting], Timed]


@dataclass(frozen=True)
class Request:
    """The options `--llama-cpp`, `--llama-type`, `--imatrix-data` and `--llama-bench`."""

    is_flagged: bool
    kinds: Sequence[str] | None = None
    data: str | None = None
    programs: Sequence[str] | None = None

    def __bool__(self) -> bool:
        return bool(self.is_flagged or self.kinds or self.programs)

    def check(self, device: torch.device) -> None:
        if self.data and not self:
            raise AccelError("--imatrix-data applies to llama.cpp; add --llama-cpp")
        if self and device.type != "cpu":
            raise AccelError(
                "--llama-cpp runs on the CPU, which is no peer of a GPU; add --device cpu"
            )


class Peers:
    """Refuses what cannot be measured when it is made, and makes the files on first use.

    Args:
        scored: the name and the text of all that KL is measured on.
        beside_dense: the types besides `FOUR_BIT` when no candidate has quantized layers.
    """

    def __init__(
        self,
        request: Request,
        chosen: Sequence[Candidate],
        scored: Iterable[tuple[str, str]],
        cache: DiskCache,
        progress: Progress,
        beside_dense: Sequence[str] = (F16,),
    ) -> None:
        self._programs = LlamaBench.each_of(request.programs or ())
        known = binding.file_types()
        conversion.check(chosen[0].checkpoint)
        usual = (*FOUR_BIT, *(nearest(chosen) or beside_dense))
        kinds = [kind.upper() for kind in request.kinds or usual]
        if unknown := [kind for kind in kinds if kind not in known]:
            raise AccelError(f"llama.cpp has no type {unknown[0]}; choose from {', '.join(known)}")
        samples = None if request.data == NONE else read_data(request.data, None)
        importance.check_held_out(samples or (), scored)
        self._kinds = list(dict.fromkeys(kinds))
        self._progress, self.trials = progress, list[Row]()
        text = request.data or OWN_TEXT
        is_weighted = samples is not None and not set(kinds) <= set(UNWEIGHTED)
        self._matrix = f"importance matrix from {text}" if is_weighted else "no importance matrix"
        if is_weighted and not request.data and any(map(_had_given_text, chosen)):
            warn(
                "the weights were calibrated on given text; for a fair peer, and to check that "
                "it is not scored, give it as --imatrix-data too"
            )
        self._maker = GgufFiles(chosen[0].checkpoint, cache, samples, progress)

    @functools.cached_property
    def files(self) -> list[GgufFile]:
        return [self._maker.of(kind) for kind in self._kinds]

    def decoding(
        self, library: Library, ids: Sequence[int], tokens: int, rounds: int
    ) -> dict[str, Timed]:
        """By name, each build on each file, after `ids`."""
        work, trial = f"decoding at {len(ids):,}", _decoding(ids, TRIAL_TOKENS, TRIAL_ROUNDS)
        return self._each(library, FOR_DECODING, work, trial, _decoding(ids, tokens, rounds))

    def prefill(self, library: Library, ids: Sequence[int]) -> dict[str, Timed]:
        def start(runner: Runner, path: Path, setting: Setting) -> Timed:
            return runner.prefill(path, setting, ids)

        return self._each(library, FOR_PROMPTS, f"a prompt of {len(ids):,}", start, start)

    def fastest_cache(self, file: GgufFile, ids: Sequence[int]) -> Setting:
        """For an engine that also reads and verifies, and so gains from repacking."""
        settings = [setting for setting in FOR_DECODING if setting.repacks]
        trial = _decoding(ids, TRIAL_TOKENS, TRIAL_ROUNDS)
        return self._fastest(None, file, settings, f"decoding at {len(ids):,}", trial)

    def _each(
        self, library: Library, settings: Sequence[Setting], work: str, trial: Start, start: Start
    ) -> dict[str, Timed]:
        found = {}
        for program in (None, *self._programs):
            for file in self.files:
                runner = program or library
                best = self._fastest(program, file, settings, work, trial)
                timer, cells = start(runner, file.path, best)
                cells = cells | {"peer_setting": str(best)}
                found[f"{runner.name} {file.kind}"] = Timed(timer, cells)
        return found

    def _fastest(
        self,
        program: LlamaBench | None,
        file: GgufFile,
        settings: Sequence[Setting],
        work: str,
        start: Start,
    ) -> Setting:
        """Each setting needs its own cache and prefill, so the trial runs only the first layers."""
        path, timers, refusals = self._maker.first_layers(file), {}, []
        with Library() as library:
            runner = program or library
            name = f"{runner.name} {file.kind}"
            for setting in settings:
                try:
                    timer = start(runner, path, setting).timer
                    # A program refuses a setting only when it runs.
                    if program:
                        timer()
                    timers[str(setting)] = timer
                except AccelError as refusal:
                    refusals.append(refusal)
            if not timers:
                raise refusals[0]
            if refusals:
                warn(f"{len(refusals)} settings of {name} are left out: {refusals[0]}")
            label = f"Trying {name} at {work}"
            seconds = timing.in_turns(timers, TRIAL_ROUNDS, label, self._progress)
        best, rows = timing.winner(seconds)
        self.trials += [{"engine": name, "work": work} | row for row in rows]
        return next(setting for setting in settings if str(setting) == best)

    def cells(self, of_file: Callable[[GgufFile], Row]) -> dict[str, Row]:
        """By the name of every build on every file."""
        rows = {file.kind: of_file(file) for file in self.files}
        names = [Library.name, *(program.name for program in self._programs)]
        return {f"{name} {kind}": row for name in names for kind, row in rows.items()}

    def section(self) -> Section:
        rows: list[Row] = [
            {"type": file.kind, **file.sizes(), "layer_types": file.layer_types}
            for file in self.files
        ]
        title = f"llama-cpp-python {binding.description()}; {self._matrix}"
        return Section("peer_files", title, rows)


def _decoding(ids: Sequence[int], tokens: int, rounds: int) -> Start:
    return lambda runner, path, setting: runner.decoding(path, setting, ids, tokens, rounds)


def nearest(chosen: Sequence[Candidate]) -> list[str]:
    widths = filter(None, (layer_width(candidate.source) for candidate in chosen))
    return [NEAREST[min(NEAREST, key=lambda n: abs(n - bits))] for bits in widths]


def _had_given_text(candidate: Candidate) -> bool:
    packed = candidate.bundle.manifest["parts"].get("packed", {}) if candidate.bundle else {}
    return bool((packed.get("calibration") or {}).get("source", OWN_TEXT) != OWN_TEXT)
