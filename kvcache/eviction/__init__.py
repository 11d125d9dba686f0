"""Drops the tokens that a policy scores lowest, and frees their pages."""
