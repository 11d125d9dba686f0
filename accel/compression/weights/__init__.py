"""Packs a model's weights, with one matrix in memory at a time."""
