"""`fit`, `evaluate` and `predict`."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from hapi_probe.bridge import hapi
from hapi_probe.bridge.patch import Patches
from hapi_probe.loops.batch_calls import BatchSteps, model_session
from hapi_probe.session.console import Plan
from hapi_probe.session.passes import TimedLoader
from hapi_probe.session.recorder import Recorder
from hapi_probe.session.session import Session


class FitLoop:
    """Follows one call. hapi has no `finally`, so every way into user code is wrapped here."""

    def __init__(self, recorder: Recorder, model: Any, call: hapi.HapiCall) -> None:
        self._recorder, self._model, self.call = recorder, model, call
        self._patches = Patches()
        self._session: Session | None = None
        self._steps: BatchSteps | None = None
        self._watched: dict[str, Any] = {}
        self._last_event = f"on_{call.mode}_end"
        self.in_callback = False
        call.around_callbacks(Patches(), self._dispatch)  # the list is this call's own

    def _dispatch(self, notify: Any, event: str, *args: Any) -> None:
        steps = self._steps
        try:
            if steps is None:
                # Before any other callback begins, so that a refused run leaves nothing of theirs.
                steps = self._open()
            # What a callback does with the model is not a step of this call.
            was_suspended, steps.suspended = steps.suspended, True
            self.in_callback = True
            notify(event, *args)
            self.in_callback, steps.suspended = False, was_suspended
            if event == self._last_event:
                self.finish(event)
        except BaseException:
            self.close(failed=True)
            raise

    def finish(self, event: str) -> None:
        """Close if this is the end of the call, and not only of a validation pass."""
        if event == self._last_event and self._session is not None:
            self.close(failed=False)
            self._session.announce()

    def close(self, failed: bool, announce: bool = True) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._patches.remove)
            for watched in self._watched.values():
                stack.callback(watched.close)
            if self._session is not None:
                self._session.close(failed, announce)

    @property
    def is_open(self) -> bool:
        return self._session is not None and self._session.is_open

    def _open(self) -> BatchSteps:
        params = self.call.params
        session = model_session(self._recorder, self._model, self._plan(), bool(params["verbose"]))
        self._session = session
        session.open(self.call.loaders)
        self._steps = BatchSteps(session, self._patches)
        self._steps.suspended = True
        hapi.around_passes(self._patches, self._model, self._run_pass)
        return self._steps

    def _plan(self) -> Plan:
        params, plan = self.call.params, Plan()
        epochs = params["epochs"] or 1
        for mode, loader in self.call.loaders.items():
            passes = epochs if mode == self.call.mode else math.ceil(epochs / self.call.eval_freq)
            try:
                batches = params["steps"] if mode == "train" else len(loader)
            except Exception:  # a stream
                batches = 0
            plan.passes[mode] = passes, batches or 0
        return plan

    def _run_pass(self, run: Any, loader: Any, callbacks: Any, mode: str, *args: Any) -> Any:
        session, steps = self._session, self._steps
        if callbacks is not self.call.callbacks or session is None or steps is None:
            return run(loader, callbacks, mode, *args)  # a call that a callback made
        try:
            if mode not in self._watched:
                self._watched[mode] = session.guard.watch(TimedLoader.untimed(loader), mode)
            this_pass = session.begin_pass(
                mode, self._watched[mode], validation=mode != self.call.mode
            )
            session.clock.lap()
            steps.suspended = False
            returned = run(TimedLoader(this_pass, session.clock, loader), callbacks, mode, *args)
            steps.suspended = True
            session.end_pass(mode)
            if mode == "predict":  # hapi stacks the outputs next, where an error would go unseen
                self.close(failed=False, announce=False)
            return returned
        except BaseException:
            self.close(failed=True)
            raise
