"""`scripts/gpu-check`: everything that has to be checked, tuned and timed on a GPU."""
