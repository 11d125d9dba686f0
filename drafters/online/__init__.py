"""Learns a drafter from a server's own traffic, after Aurora (arXiv 2602.06932)."""
