"""`accel-bench tune`: the fastest mix of features that stays inside a user's limits."""
