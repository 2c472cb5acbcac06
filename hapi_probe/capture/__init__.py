"""Turn a running model into step records."""
