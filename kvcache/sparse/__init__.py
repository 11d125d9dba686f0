"""Sparse attention: each query ranks the keys by a small index, and attends to the best few."""
