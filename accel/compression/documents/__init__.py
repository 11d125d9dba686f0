"""Trains the adapters with which a model reads documents that were encoded apart."""
