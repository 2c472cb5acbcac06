"""Run a step of the user's again: for the trial, to explain a fault, or for `replay`.

- `saved_step.py` has `SavedStep`, and `rerun`, which makes its calls again.
- `apart.py` decides where that may happen: in a fork, in this process, or not at all.
"""
