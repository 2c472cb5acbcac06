"""Capture for static programs, whose tensors exist only if a run fetches them."""
