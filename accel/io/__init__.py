"""Reads and writes checkpoints, bundles, drafters and scorers."""
