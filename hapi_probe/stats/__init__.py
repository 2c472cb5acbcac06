"""Summaries and fingerprints of arrays."""
