"""The code that finds the index, the loss, the label and the prediction of each sample of a step.

- `sample_rows.py` turns them into the step's rows of the table of samples.
- `hapi_samples.py` finds them in the steps of a `paddle.Model`.
- `loop_losses.py` follows the outputs of a script's own loop, and `figures.py` finds them there,
  with `loss_formula.py` and `loop_labels.py`.
- `excerpts.py` cuts out what a preview shows, and `hardest.py` keeps that for the highest losses.
- `margins.py` computes the margins by which labels are ranked as likely to be wrong.

Start with `sample_rows.py`.
"""
