"""Runs a trained block drafter as a source of drafts."""
