"""Record a loop that marks nothing, by watching Paddle: `probe.attach()` and `hapi-probe run`.

- `loop.py` connects the parts, and `lazy_session.py` opens the session at the first step.
- `dynamic.py`, `programs.py` and `serving.py` find the steps of networks, programs and predictors.
- `boundaries.py` decides where a dynamic step ends, from its `step_history.py` and the calls that
  `arrivals.py` describes. `interruption.py` sets a training step aside for an evaluation.
- `figure_owners.py` gives each figure to the step whose outputs it is computed from, which are in
  `kept_figures.py` meanwhile. `step_parts.py` splits off the calls that prove to be evaluations.
- `script_loops.py` finds the loops around a call, and `positions.py` follows their runs.
- `bare_tensors.py` has the steps that call no layer. `owner.py` is its view of `dynamic.py`.
- `training_events.py` gives each backward pass and update to its steps, which makes them training.
- `pending.py` holds each ended step, with its `evidence.py`, until its mode and epoch are known.
- `loaders.py` follows the DataLoaders, and `epochs.py` readers and epoch counters. From those,
  `epoch_starts.py` marks the epochs. `acting.py` recognises an agent's calls between updates.
- `turns.py` keeps evaluations apart that take turns.
- `networks.py` and `newcomers.py` group the networks, `capture.py` records them, and `dropped.py`
  releases them.
- `step_metrics.py`, `metrics.py` and `visualdl_scalars.py` collect the losses, the metrics and the
  logged scalars.
- `updates.py` notices the updates that the session misses.
- `failures.py` reports the Probe's errors to a script that catches them.

Start with `loop.py`.
"""
