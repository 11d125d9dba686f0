"""`accel train-drafter`: the target writes answers, and a drafter learns from them."""
