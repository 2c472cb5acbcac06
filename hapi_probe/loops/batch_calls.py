"""Steps that are calls of `train_batch`, `eval_batch` and `predict_batch`."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Iterable
from typing import Any, TypeGuard

from hapi_probe.bridge import hapi
from hapi_probe.bridge.layers import Hooks, unwrapped
from hapi_probe.bridge.metrics import BatchMetrics
from hapi_probe.bridge.patch import Patches
from hapi_probe.capture import samples
from hapi_probe.capture.dynamic import DynamicBackend
from hapi_probe.errors import ProbeError
from hapi_probe.record import MODES, STEP_COLUMNS, TIMES
from hapi_probe.session.console import Plan
from hapi_probe.session.recorder import Recorder
from hapi_probe.session.session import Session
from hapi_probe.step import Backend, Call, Step, TrainingSetup


def model_session(
    recorder: Recorder, model: Any, plan: Plan, verbose: bool, tapping: Iterable[Any] = ()
) -> Session:
    loss, static = hapi.loss_of(model), hapi.is_static(model)
    setup = TrainingSetup(model.network, hapi.optimizers_of(model), model, loss, static)
    tapping = [loss, *tapping]
    backend: Backend
    if static:
        from hapi_probe.capture.static import model_backend

        backend = model_backend(setup, recorder.options, recorder, tapping)
    else:
        backend = DynamicBackend(setup, recorder.options, recorder, tapping)
    return Session(recorder, setup, backend, plan, verbose)


class BatchSteps:
    """Makes a step of each batch call, until `patches` are removed or while not `suspended`."""

    def __init__(self, session: Session, patches: Patches) -> None:
        self.suspended = False
        self._session, self._model = session, session.setup.model
        self._metrics = BatchMetrics(hapi.metrics_of(self._model), patches)
        self._hooks = Hooks()
        self._loss_was_finite = True
        for mode in MODES:
            patches.wrap(self._model, f"{mode}_batch", functools.partial(self._run, mode))

    def _run(self, mode: str, run: Any, *args: Any, **kwargs: Any) -> Any:
        session = self._session
        if self.suspended or session.step is not None or not session.is_open:
            return run(*args, **kwargs)
        inputs = _as_list(args[0] if args else kwargs.get("inputs"))
        labels = _as_list(args[1] if len(args) > 1 else kwargs.get("labels"))
        step = session.begin_step(mode, inputs, labels)
        metrics: dict[str, float] = {}
        try:
            self._metrics.values = metrics
            if not session.setup.static and (step.recorded or step.padding is not None):
                self._keep_call(step)
            try:
                returned = run(*args, **kwargs)
            finally:
                self._metrics.values = None
                self._hooks.remove()
            started = time.perf_counter()
            if mode != "predict":
                self._log(step, returned, metrics)
            session.clock.probe += time.perf_counter() - started
        except BaseException as error:
            session.end_step(error)
            if step.loader is not None and _may_be_the_data(error):
                blamed = session.guard.blame(error, step.loader, inputs, labels)
                if blamed is not None:
                    raise blamed from error
            raise
        session.end_step()
        if self._loss_was_finite and not math.isfinite(step.metrics.get("loss", 0.0)):
            self._loss_was_finite = False
            if step.loader is not None:
                session.guard.loss_not_finite(step.loader, inputs, labels)
        return returned

    def _keep_call(self, step: Step) -> None:
        def called(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            step.calls = step.calls or [Call(layer, args, kwargs)]

        def returned(layer: Any, output: Any) -> None:
            step.outputs = output if step.outputs is None else step.outputs

        network = unwrapped(self._model.network)
        self._hooks.before(network, called)
        self._hooks.after(network, returned)

    def _log(self, step: Step, returned: Any, metrics: dict[str, float]) -> None:
        losses = hapi.batch_losses(self._model, returned)
        if losses and step.padding is not None and step.outputs is not None:
            losses |= samples.losses_without_padding(step, self._session.setup.loss)
        taken = (*losses, *step.metrics, *STEP_COLUMNS, *TIMES)
        own = {f"{name}_metric" if name in taken else name: v for name, v in metrics.items()}
        step.metrics = losses | own | {n: v for n, v in step.metrics.items() if n not in losses}


def _as_list(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def _may_be_the_data(error: BaseException) -> TypeGuard[Exception]:
    return isinstance(error, Exception) and not isinstance(error, ProbeError | Warning)
