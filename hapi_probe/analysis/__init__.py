"""Pure functions of arrays: summaries, health rules, comparing runs."""
