"""`accel-bench kernels`."""
