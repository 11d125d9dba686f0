"""A pretended H100, on which the real CUDA code paths run without one.

    with Card() as card:                     # or the `card` fixture
        model = accel.load(folder, dtype="float16")
        with card.counting() as counts:      # counts.syncs, .uploads, .launches, .operators
            model.generate(...)
        with card.strictly():                # raises Forbidden, as the capture of a graph does
            step()

Its tensors say that they are on `cuda:0`. They compute on the CPU, and Triton's launches run in the
interpreter, which gets bfloat16 wrong. With `Card(has_values=False)` floats are on `meta`, at any
size, and read as zeros, and launches are only recorded. Operands on two devices always fail.

A graph replays the recorded operators and launches without the Python between them, and fails if
one of its inputs has been freed. `torch.compile` does nothing here. Autograd works. An operator
that only CUDA has gets a `stand_in`, in a module of this package.
"""

import importlib
import pkgutil

from tests.card.device import Card
from tests.card.tensors import Forbidden, stand_in

__all__ = ["Card", "Forbidden", "stand_in"]

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")
