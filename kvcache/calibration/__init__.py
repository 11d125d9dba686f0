"""Transforms, one method to a file, and the statistics that they are fitted on."""
