"""The loop: faults in how it uses its optimizers, modes and metrics."""
