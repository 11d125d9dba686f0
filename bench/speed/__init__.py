"""`accel-bench speed` and `drafters`."""
