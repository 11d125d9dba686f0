"""The transformers host."""

from accel.utils import vision_ops

# Before any of transformers' models is imported.
vision_ops.declare_if_missing()
