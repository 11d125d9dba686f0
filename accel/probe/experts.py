"""How a mixture of experts stacks its matrices."""

from typing import Any, NamedTuple

import torch


class ExpertLayout(NamedTuple):
    """`shapes` has one expert's `(outputs, inputs)` for each stack, in the order of use."""

    experts: int
    shapes: dict[str, tuple[int, int]]
    is_transposed: bool

    @classmethod
    def of(cls, module: Any) -> "ExpertLayout | None":
        """None unless the module follows transformers' `ExpertsInterface`."""
        is_transposed = vars(module).get("is_transposed") if module is not None else None
        # Llama 4 weighs an expert's input and not its output, so it cannot use that interface.
        is_transposed = True if type(module).__name__ == "Llama4TextExperts" else is_transposed
        if is_transposed is None:
            return None
        names = ("gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj")
        stacks = [module._parameters.get(name) for name in names]
        if any(stack is None or stack.ndim != 3 for stack in stacks):
            return None
        shapes = [(x.shape[2], x.shape[1]) if is_transposed else tuple(x.shape[1:]) for x in stacks]
        return cls(len(stacks[0]), dict(zip(names, shapes, strict=True)), is_transposed)

    def upright(self, stack: torch.Tensor) -> torch.Tensor:
        """A stock stack as `[experts, outputs, inputs]`."""
        return stack.mT if self.is_transposed else stack

    def stacked(self, name: str) -> tuple[int, int]:
        """The shape of a stack as one matrix, with each expert's rows after those before."""
        outputs, inputs = self.shapes[name]
        return self.experts * outputs, inputs
