"""Take the steps of one `fit`, `evaluate`, `predict` or `attach` from the loop to the store.

- `session.py` has `Session`, which a loop opens, and which owns the parts of one such call.
- `steps.py` begins and ends each `Step`. `dispatch.py` sends an inspected step's events to the
  listeners, and `plain_steps.py` checks any other step for a NaN.
- `joining.py` makes one step of several that prove to be its parts.
- `passes.py` makes the `FinishedStep`, which waits in `held_steps.py` if it has values on a device.
- `recorder.py` has `Recorder`, which owns the run over all sessions of a Probe. It queues each
  record for `writer_thread.py`, which stores it within the limit of `budget.py`.
- The recorder also owns `faults.py`, `dataset_numbers.py`, `segments.py` and `scalar_buffer.py`.
- Listeners: `previews.py`, `suspects.py`, `input_scales.py`, `memory.py` and `profiling.py`.
- Helpers: `dataset_facts.py` looks up names, and `placeholders.py` detects dummy labels.
- `console.py` prints, `ending.py` explains an exception, `shutdown.py` closes what is left open.

Start with `session.py`, then `steps.py` and `recorder.py`.
"""
