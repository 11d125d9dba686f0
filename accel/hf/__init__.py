"""The transformers host."""

from accel import vision_ops

# Before any of transformers' models is imported.
vision_ops.declare_if_missing()
