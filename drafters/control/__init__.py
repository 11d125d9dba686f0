"""Chooses how many drafted tokens each pass verifies."""
