"""`accel-bench documents`."""
