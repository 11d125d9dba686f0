"""The stock model without its matrices. Whoever runs it does each product.

Several batches can go through it in lockstep: all of them stop at a matrix, which is then read,
used and dropped. So a model of any depth and architecture needs memory for one matrix.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from greenlet import getcurrent, greenlet

from accel.compression.weights.dense_checkpoint import DenseCheckpoint
from accel.probe.configs import auto_class
from accel.runtime.experts import ExpertsInTurn

# Each greenlet has its own context.
_batch: ContextVar[int] = ContextVar("batch")


class Call(NamedTuple):
    """One product with a matrix, without its bias, or one lookup.

    Attributes:
        x: `[tokens, inputs]`, or for a lookup the ids `[tokens]`.
        experts: in a stack, how many of the tokens each expert has, in order.
    """

    name: str
    x: torch.Tensor
    experts: dict[int, int] | None = None

    @property
    def is_lookup(self) -> bool:
        return self.x.ndim == 1


# Gives `[tokens, outputs]`, or the rows that were looked up.
Product = Callable[[Call], torch.Tensor]
# Takes a matrix's name and the batches that wait for it. It gives what answers a batch's call, or
# None to end the run.
Visitor = Callable[[str, dict[int, Call]], Callable[[int, Call], torch.Tensor] | None]


class StreamedModel:
    """`model` runs in `dtype`, and `product` answers its calls. It keeps no cache."""

    def __init__(self, source: DenseCheckpoint, device: torch.device, dtype: torch.dtype) -> None:
        anatomy, self.device, self.dtype = source.checkpoint.anatomy, device, dtype
        self.product: Product = _wait
        # SDPA would leave the soft-cap out.
        eager = (
            {"attn_implementation": "eager"} if any(x.softcap for x in anatomy.spec.layers) else {}
        )
        with torch.device("meta"):
            config = copy.deepcopy(anatomy.config)
            self.model = auto_class(config).from_config(config, dtype=dtype, **eager).eval()
        matrices = {*source.linears, *source.tables, source.embedding, source.head}
        for name, module in self.model.named_modules():
            if anatomy.is_idle(name):
                continue
            if layout := anatomy.experts.get(name):
                module.__class__ = type(type(module).__name__, (_Experts, type(module)), {})
                vars(module).update(layout=layout, name=name, ask=self._ask)
            keys = layout.shapes if layout else ["weight"] * (name in matrices)
            for key in keys:
                meta = module._parameters.pop(key)
                vars(module)[key] = _Matrix.of(name, meta, device, self._ask)
            for tensors in (module._parameters, module._buffers):
                for key, meta in tensors.items():
                    if meta is not None:
                        path = f"{name}.{key}".lstrip(".")
                        x = (
                            anatomy.buffers[path]
                            if path in anatomy.buffers
                            else source.tensor(path)
                        )
                        tensors[key] = x.to(device, meta.dtype, copy=True)

    def logits(self, ids: torch.Tensor) -> torch.Tensor:
        """`[batch, tokens, vocabulary]` for `ids` `[batch, tokens]`, by `product`."""
        out: torch.Tensor = self.model(input_ids=ids.to(self.device), use_cache=False).logits
        return out

    @torch.no_grad()
    def in_lockstep(
        self,
        batches: Iterable[torch.Tensor],
        visit: Visitor,
        finish: Callable[[int, torch.Tensor], None] = lambda index, logits: None,
    ) -> None:
        """Runs `batches`, each `[batch, tokens]`. `finish` gets each one's index and logits."""

        def run(index: int, ids: torch.Tensor) -> None:
            _batch.set(index)
            finish(index, self.logits(ids))

        runners: Sequence[Any] = [greenlet(partial(run, *x)) for x in enumerate(batches)]
        try:
            calls = {index: runner.switch() for index, runner in enumerate(runners)}
            while calls:
                name = next(iter(calls.values())).name
                waiting = [index for index, call in calls.items() if call.name == name]
                if not (answer := visit(name, {index: calls[index] for index in waiting})):
                    return
                for index in waiting:
                    # No name may hold the input, so that it is freed as its batch goes on.
                    calls[index] = runners[index].switch([answer(index, calls.pop(index))])
                calls = {index: calls[index] for index in sorted(calls) if calls[index]}
                del answer
        finally:
            for runner in runners:
                runner.throw()

    def _ask(self, call: Call) -> torch.Tensor:
        return self.product(call).to(self.dtype)


def current_batch() -> int:
    """The index of the batch whose forward is running, in a hook of a model in lockstep."""
    return _batch.get()


def _wait(call: Call) -> torch.Tensor:
    # The answer comes in a list, since the switch keeps its arguments alive.
    scheduler: Any = getcurrent().parent
    answer: torch.Tensor = scheduler.switch(call).pop()
    return answer


class _Matrix(torch.Tensor):
    """Stands for a module's weight, so that a subclass's own forward still runs around it."""

    module: str
    ask: Product

    @staticmethod
    def of(module: str, meta: torch.Tensor, device: torch.device, ask: Product) -> "_Matrix":
        make: Any = torch.Tensor._make_wrapper_subclass
        matrix: _Matrix = make(_Matrix, meta.shape, dtype=meta.dtype, device=device)
        matrix.module, matrix.ask = module, ask
        return matrix

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding:
            ids, matrix = args[:2]
            return matrix.ask(Call(matrix.module, ids.flatten())).unflatten(0, ids.shape)
        if func is F.linear:
            x, matrix = args[:2]
            bias = args[2] if len(args) > 2 else (kwargs or {}).get("bias")
        elif func is torch.addmm:
            bias, x, matrix = args
        else:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        out = matrix.ask(Call(matrix.module, x.flatten(0, -2))).unflatten(0, x.shape[:-1])
        return out if bias is None else out + bias

    @classmethod
    def __torch_dispatch__(cls, *unused: Any, **more: Any) -> NoReturn:
        raise NotImplementedError("the model computes with a packed weight itself")


class _Experts(ExpertsInTurn):
    def forward(self, hidden: torch.Tensor, *routes: torch.Tensor | None) -> torch.Tensor:
        """Unsliced, so that calibration sees all the tokens in one call."""
        return self._weighted_outputs(hidden, *routes) if routes else self._weighted_inputs(hidden)  # type: ignore[arg-type]

    def runs_in_turn(self, hidden: torch.Tensor) -> bool:
        return True

    def project(self, name: str, rows: torch.Tensor, counts: dict[int, int]) -> torch.Tensor:
        out: torch.Tensor = self.ask(Call(f"{self.name}.{name}", rows, counts))
        return out
