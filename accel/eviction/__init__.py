"""Eviction as a user meets it: choosing a policy, and training and storing its scorer."""
