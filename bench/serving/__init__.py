"""`accel-bench serve` and `learn`, which measure a running server."""
