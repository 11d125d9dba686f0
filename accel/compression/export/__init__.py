"""Writes a packed checkpoint as compressed-tensors, which other engines run without accel."""
