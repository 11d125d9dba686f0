"""Fathom: each query scans some bits of the keys, and attends to the best few."""
