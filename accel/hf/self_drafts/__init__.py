"""Drafts from the model itself, for both hosts: its heads, its assistant or its own layers."""
