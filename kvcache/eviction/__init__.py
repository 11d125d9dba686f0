"""Drops the tokens that a policy scores lowest, and gives their pages back."""
