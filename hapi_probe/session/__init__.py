"""One call, from its first step to the closed run."""
