"""Steps that are calls of `train_batch`, `eval_batch` and `predict_batch`."""

from __future__ import annotations

import functools
from typing import Any

import paddle

from hapi_probe.bridge import hapi
from hapi_probe.bridge.metrics import BatchMetrics
from hapi_probe.bridge.nested import as_list
from hapi_probe.capture.dynamic import DynamicCapture
from hapi_probe.record import MODES
from hapi_probe.sandbox.purity import is_pure
from hapi_probe.session.console import Plan
from hapi_probe.session.recorder import Recorder
from hapi_probe.session.session import Session
from hapi_probe.step import Capture, Step, TrainingSetup


def model_session(
    recorder: Recorder, model: paddle.Model, verbose: bool, plan: Plan | None = None
) -> Session:
    loss, static = hapi.loss_of(model), hapi.is_static(model)
    setup = TrainingSetup(model.network, hapi.optimizers_of(model), model, loss, static)
    capture: Capture
    if static:
        from hapi_probe.capture.static.model import ModelCapture

        capture = ModelCapture(setup, recorder.options, recorder)
    else:
        capture = DynamicCapture(setup, recorder.options, recorder)
    return Session(recorder, setup, capture, verbose, plan)


class BatchSteps:
    """Makes a step of each batch call of the session's model, while it is not `suspended`."""

    def __init__(self, session: Session, suspended: bool = False) -> None:
        self._session, self._model, self.suspended = session, session.setup.model, suspended
        trial = is_pure if session.options.check else None
        self._metrics = BatchMetrics(self._model, trial, session.recorder, session.patches)
        for mode in MODES:
            session.patches.wrap(self._model, f"{mode}_batch", functools.partial(self._run, mode))

    def _run(self, mode: str, run: Any, *args: Any, **kwargs: Any) -> Any:
        session = self._session
        if self.suspended or session.step is not None or not session.is_open:
            return run(*args, **kwargs)

        def run_batch(step: Step) -> Any:
            rates, step.metrics = step.metrics, {}
            try:
                self._metrics.step = step
                returned = run(*args, **kwargs)
            finally:
                self._metrics.step = None
            with step.clock:
                losses = {} if mode == "predict" else hapi.batch_losses(self._model, returned)
                step.metrics = losses | step.metrics | rates
            return returned

        inputs = as_list(args[0] if args else kwargs.get("inputs"))
        labels = as_list(args[1] if len(args) > 1 else kwargs.get("labels"))
        return session.run_step(run_batch, mode, inputs=inputs, labels=labels)
