"""accel-bench: speed, quality and kernel measurements."""
