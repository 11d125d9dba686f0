"""Turns settings into what a model runs with. Both hosts use it."""
