"""`accel-bench quality`."""
