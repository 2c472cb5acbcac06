"""Gather the facts that the rules in `rules/data/` read, by watching and by small experiments."""
