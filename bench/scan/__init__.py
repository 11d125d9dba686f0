"""`accel-bench scan`: Fathom beside other scans of the same codes, and beside dense attention."""
