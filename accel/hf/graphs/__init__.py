"""Decode and verify steps in CUDA graphs. `runner.py` decides, and `step.py` is one graph."""
