"""Makes a stock model the host."""

from typing import Any

from accel.hf.attach import attach
from accel.hf.fusion import fuse
from accel.hf.trial import try_host
from accel.probe.anatomy import Anatomy, anatomy_of


def adopt(model: Any, anatomy: Anatomy | None = None, owns_weights: bool = True) -> Any:
    """Moves a stock model, in place, to our kernels and to exact pages."""
    trial = try_host(anatomy := anatomy or anatomy_of(model.config, type(model)))
    attach(model, anatomy, owns_weights, trial.is_stepwise)
    fuse(model, trial.fusions)
    return model
