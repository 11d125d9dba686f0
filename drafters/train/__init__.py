"""Trains a drafter on the answers of its target."""
