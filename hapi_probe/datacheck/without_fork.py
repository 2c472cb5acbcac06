"""What the data check leaves out on a system where it has no fork, such as Windows."""

from __future__ import annotations

SAMPLES = 8  # that a Probe's quick check reads


def notes(reads_few: bool, with_model: bool) -> list[str]:
    """They name no split, so that a run keeps each of them once."""
    left_out = ["whether reading a sample changes it (changed-by-reading)"]
    if reads_few:
        left_out.append(f'more than {SAMPLES} samples of a split (check="full" reads them all)')
    if with_model:
        left_out.append(
            "the model, for which the first step stands in" if reads_few else "the backward pass"
        )
        left_out.append("whether a loss of your own broadcasts its target (broadcast-target)")
    return [
        f"There is no fork on this system, so the data check did not try: {'; '.join(left_out)}. "
        "A sample that fails in training is still named."
    ]
