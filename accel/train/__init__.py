"""Trains drafters, ahead of time or while serving."""
