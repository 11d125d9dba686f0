"""A set of CUDA graphs for each length of block, down to one token, which is plain decoding."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sglang.srt.runtime_context import get_spec

from accel.sglang.backend import Backend
from accel.sglang.drafts.budget import most_requests
from accel.sglang.plan import Plan

# An object, the name of one of its attributes, and the value that a width needs there.
_Setting = tuple[Any, str, Any]


def graph_widths(widest: int) -> list[int]:
    return [*(1 << power for power in range((widest - 1).bit_length())), widest]


def with_narrow_widths(counts: list[int], runner: Any) -> list[int]:
    """A hook, so that the graphs' shared buffer of logits suits every width."""
    return graph_widths(max(counts))


def drafting_sizes(
    plan: Plan, sizes: tuple[list[int], list[int]], runner: Any, width: int = 1, **kwargs: Any
) -> tuple[list[int], list[int]]:
    """A hook. Batches that are too large to draft need no wide graphs."""
    # LoRA sizes its shared buffers by the first graphs, which must then be the largest.
    if kwargs.get("captured_req_width", width) == 1 or plan.has_lora:
        return sizes
    captured, compiled = sizes
    largest = next((size for size in captured if size >= most_requests(plan)), captured[-1])
    return [n for n in captured if n <= largest], [n for n in compiled if n <= largest]


class Widths:
    """SGLang sets up the widest. Each other gets its graphs, and what is fixed to their width."""

    def __init__(self, runner: Any, widths: Sequence[int]) -> None:
        self._runner, self._widths = runner, widths
        self._set_up()

    @contextmanager
    def running(self, width: int) -> Iterator[None]:
        # After a weight update, SGLang may have captured its own graphs again.
        if self._runner.decode_cuda_graph_runner is not self._widest:
            self._set_up()
        replaced = _apply(self._settings.get(width, ()))
        try:
            yield
        finally:
            _apply(replaced)

    def _set_up(self) -> None:
        self._widest = self._runner.decode_cuda_graph_runner
        self._settings: dict[int, list[_Setting]] = {}
        # The wider come first, so that the others fit in the memory that they have pooled.
        for width in reversed(self._widths[:-1]):
            with get_spec().override(speculative_num_draft_tokens=width):
                self._settings[width] = self._settings_for(width)

    def _settings_for(self, width: int) -> list[_Setting]:
        runner, backend = self._runner, self._runner.attn_backend
        # Ours takes any width. SGLang's keep tables for the one that they were built with.
        if not isinstance(backend, Backend):
            with _restoring([runner]):
                backend = runner._get_attention_backend(init_new_workspace=True)
            runner.runner_ids.bind_and_verify_backends([backend])
        settings: list[_Setting] = [(runner, "attn_backend", backend)]
        if self._widest is None:
            return settings
        lora = (
            [runner.lora_manager, runner.lora_manager.lora_backend] if runner.lora_manager else []
        )
        if lora:
            # That would free buffers which the wider graphs read.
            lora[1].resize_cuda_graph_moe_buffers = lambda tokens: False
        replaced = _apply(settings)
        with _restoring(lora) as changed:
            graphs = type(self._widest)(
                runner, attn_backend=backend, speculative_num_draft_tokens=width
            )
        _apply(replaced)
        return [*settings, *changed, (runner, "decode_cuda_graph_runner", graphs)]


def _apply(settings: Sequence[_Setting]) -> list[_Setting]:
    """Returns the settings that undo these."""
    replaced = [(owner, name, getattr(owner, name)) for owner, name, _ in settings]
    for setting in settings:
        setattr(*setting)
    return replaced


@contextmanager
def _restoring(owners: Sequence[Any]) -> Iterator[list[_Setting]]:
    """Undoes the block's changes to these objects' attributes. Yields a list that gets them."""
    before = [(owner, name, value) for owner in owners for name, value in vars(owner).items()]
    changed: list[_Setting] = []
    yield changed
    changed += _apply([old for old in before if getattr(*old[:2]) is not old[2]])
