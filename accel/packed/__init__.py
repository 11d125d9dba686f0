"""Checkpoints with a packed head or packed weights. docs/weights.md describes the format."""
