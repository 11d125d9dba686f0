"""Speculative decoding: draft sources, verification, and the draft length controller."""
