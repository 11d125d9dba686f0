"""Measures what a model's layers need, by running a weightless copy built from its config."""

from accel.utils import vision_ops

# Before any of transformers' models is imported.
vision_ops.declare_if_missing()
