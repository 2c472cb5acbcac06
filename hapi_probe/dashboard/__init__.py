"""VisualDL output. The store is the source of truth: the dashboard can be rebuilt from it."""
