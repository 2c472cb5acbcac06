"""`AutomaticLoop`, which `probe.attach()` returns. It installs and removes all the watching."""

from __future__ import annotations

import functools
import multiprocessing.spawn
import os
from collections.abc import Callable
from typing import Any, NoReturn

import paddle

from hapi_probe.bridge import hapi, training
from hapi_probe.bridge.nested import as_list
from hapi_probe.bridge.patch import Patches
from hapi_probe.common.interrupts import finish_all
from hapi_probe.common.text import sentence
from hapi_probe.errors import ProbeError
from hapi_probe.loops.automatic.dynamic import DynamicSteps
from hapi_probe.loops.automatic.epochs import Readers
from hapi_probe.loops.automatic.failures import Failures
from hapi_probe.loops.automatic.lazy_session import LazySession, is_launched
from hapi_probe.loops.automatic.loaders import Loaders
from hapi_probe.loops.automatic.pending import PendingSteps
from hapi_probe.loops.automatic.programs import ProgramSteps
from hapi_probe.loops.automatic.serving import ServingSteps
from hapi_probe.loops.automatic.updates import LateUpdate
from hapi_probe.loops.automatic.visualdl_scalars import VisualDLScalars
from hapi_probe.session import shutdown
from hapi_probe.session.ending import explain_ending
from hapi_probe.session.recorder import Recorder

# Takes the callbacks of a call of `fit`, `evaluate` or `predict`, and gives those to use.
WithProbe = Callable[[list[Any]], list[Any]]


class AutomaticLoop:
    """Records whatever runs, until `close`, the end of its `with` block or the script's end.

    It pauses while another session is open: that of a Probe which the script has created, or that
    of its own Probe in `Model.fit`.
    """

    if_no_steps: str | None = None

    def __init__(self, recorder: Recorder, with_probe: WithProbe, verbose: bool) -> None:
        self.recorder, self._with_probe, self.verbose = recorder, with_probe, verbose
        self._pid, self._patches = os.getpid(), Patches()
        self._failures = failures = Failures(recorder)
        self._lazy_session = lazy_session = LazySession(recorder, verbose)
        self._loaders = loaders = Loaders(lazy_session, failures, self._is_active)
        self._readers = Readers(lambda: lazy_session.is_own_thread() and self._is_active())
        self._pending = pending = PendingSteps(lazy_session, loaders, self._readers, failures)
        self._serving = serving = ServingSteps(lazy_session, self._is_active, self._only_serves)
        self._dynamic = DynamicSteps(
            lazy_session, loaders, pending, failures, self._is_active, serving.call_layer
        )
        self._programs = ProgramSteps(
            lazy_session,
            loaders,
            pending,
            failures,
            self._may_run_program,
            lambda: self._dynamic.objectives,
        )
        loaders.listener, lazy_session.listener = self._dynamic, self._dynamic.events
        self._early = LateUpdate(lambda: shutdown.latest() is self, self._late_update)
        lazy_session.before_open, lazy_session.before_close = (
            recorder.checkpoints.hand_over,
            self._flush,
        )
        self._visualdl = VisualDLScalars(recorder.scalars)
        self._earlier_run, self._earlier_steps = recorder.root, sum(recorder.next_step.values())
        self._is_entered = self._owns_process = self._saw_another_probe = False
        self._has_handed_over = False
        self._joined = 0  # how many calls of a paddle.Model the Probe has joined
        self.is_open = True
        self.is_abandoned: Callable[[Recorder], bool] = self._must_close_for
        for other in shutdown.open_in_this_thread():  # as after a notebook cell is run again
            if isinstance(other, AutomaticLoop) and not other.is_held:
                other.close()
        shutdown.close_abandoned(recorder)
        try:
            self._open()
        except BaseException:
            self._remove()
            raise

    @property
    def is_held(self) -> bool:
        """Whether a `with` block or `hapi-probe run` will close it, so a new `attach` must not."""
        return self._is_entered or self._owns_process

    @property
    def train_steps_ended(self) -> int:
        """The number of training steps that have ended, with those that are not stored yet."""
        if not self._lazy_session.is_open:
            return self.recorder.next_step["train"]
        return self._lazy_session.session.steps.next_training_number()

    def own_process(self, exit_now: Callable[[int], NoReturn], home: str) -> None:
        """Set the loop up for `hapi-probe run`, which was started in the folder `home`.

        From then on, an error in how the Probe is used, such as a bad option, ends the script.
        """
        self.recorder.default_parent = os.path.join(home, self.recorder.default_parent)
        self._owns_process, self._failures.exit_now = True, exit_now
        self.recorder.shows_findings = self.verbose

    def follow_spawn(self, run_rank: Callable[..., Any]) -> None:
        """Have each rank of `paddle.distributed.spawn` run as `run_rank(function, *args)`."""

        def spawned(spawn: Callable[..., Any], func: Any, *args: Any, **kwargs: Any) -> Any:
            # The ranks write the run, so this process leaves the folder to them.
            self._owns_process, self._has_handed_over = False, True
            self.close()
            patches = Patches()
            patches.wrap(multiprocessing.spawn, "get_command_line", _importing_zlib_first)
            try:
                return spawn(functools.partial(run_rank, func), *args, **kwargs)
            finally:
                patches.remove()

        Patches().wrap(paddle.distributed, "spawn", spawned)  # it outlasts this loop

    def outlast_main_thread(self) -> None:
        """Keep the loop open until the process ends, since another thread may still train."""
        shutdown.register(self, is_of_this_thread=False)

    def __enter__(self) -> AutomaticLoop:
        self._is_entered = True
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._is_entered = False
        if not self.is_open or os.getpid() != self._pid:
            return
        failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
        try:
            if failed and self._lazy_session.is_own_thread():
                with self._failures:
                    self._dynamic.finish(_first_cause(error))
            explain_ending(self.recorder, error)
        finally:
            self.close(failed)

    def close(self, failed: bool = False) -> None:
        if not self.is_open or os.getpid() != self._pid:
            return
        lazy_session = self._lazy_session
        with self._failures:
            finish_all(
                self._dynamic.stop,
                self._patches.remove,
                self._serving.close,
                lambda: self.recorder.checkpoints.close(self, failed),
                lambda: lazy_session.close(failed),
                self._remove,
            )
            if failed and self._owns_process:  # it may have died after a `fit` that went well
                self.recorder.fail_afterwards()
            self.recorder.store_late_scalars()
            if lazy_session.misspelt is not None and not (failed or self._has_handed_over):
                raise lazy_session.misspelt
        if not self._has_handed_over and (reason := self._why_nothing(failed)) is not None:
            lazy_session.say(sentence("nothing was recorded: {reason}", reason=reason))

    def flush(self) -> None:
        """Hand every step that has ended, and whose mode is known, to the writer."""
        if self._lazy_session.is_open and self._lazy_session.is_own_thread():
            self._dynamic.on_exhausted()
            self._pending.store_waiting()
            self._lazy_session.session.flush()

    def _open(self) -> None:
        shutdown.register(self)
        self._loaders.open(self._patches)
        self._readers.open(self._patches)
        self._programs.open(self._patches)
        self._dynamic.open(self._patches)
        self._serving.open(self._patches)
        self._visualdl.open()
        self.recorder.checkpoints.open(self)
        hapi.around_calls(self._patches, self._hapi_call, self._hapi_callbacks)
        training.subscribe(self._early, (), clearing=False)

    def _remove(self) -> None:
        self.is_open = False
        finish_all(
            self._dynamic.stop,
            self._patches.remove,
            self._visualdl.close,
            lambda: self.recorder.checkpoints.close(self, True),
            lambda: training.unsubscribe(self._early),
            lambda: self._loaders.close(end_passes=self._owns_process),
            lambda: shutdown.unregister(self),
        )

    def _flush(self) -> None:
        """End the running step and store all pending ones, just before the session closes."""
        finish_all(
            self._dynamic.finish,
            lambda: self._pending.store(everything=True),
            self._dynamic.forget,
            self._programs.forget,
        )

    def _is_active(self) -> bool:
        """Return True unless another session is open, or this is a fork or an isolated rerun."""
        if training.here.isolation or os.getpid() != self._pid:
            return False
        latest = shutdown.latest()
        return latest is self or self._lazy_session.owns(latest)

    def _only_serves(self) -> bool:
        return not (self._dynamic.saw_a_call or self._pending.has_trained)

    def _late_update(self, optimizer: Any) -> None:
        if self._lazy_session.is_open:
            self._dynamic.events.on_after_update(None, optimizer)

    def _may_run_program(self) -> bool:
        """Return True if a program's run may be a step now. If so, end the dynamic step first."""
        if not self._dynamic.follows(None) or self._dynamic.is_in_a_call:
            return False
        self._dynamic.finish()
        return True

    def _must_close_for(self, successor: Recorder) -> bool:
        """Return True if this loop must close because a new Probe writes to the same folder.

        It is called whenever a session opens, and also notes that another Probe was seen.
        """
        own = self.recorder
        if successor is own:
            return False
        self._saw_another_probe = self._lazy_session.has_had_successor = True
        if self.is_held or own.folder is None or successor.folder is None:
            return False
        return own.folder.location == successor.folder.location

    def _hapi_call(self, call: Any, *args: Any, **kwargs: Any) -> Any:
        joined = self._joined
        try:
            return call(*args, **kwargs)
        except ProbeError:
            if self._joined == joined:  # the script's own Probe raised it
                raise
            with self._failures:
                raise

    def _hapi_callbacks(self, given: Any) -> Any:
        """Return the `given` callbacks of `fit`, `evaluate` or `predict`, with the Probe added."""
        if not self._is_active():
            return given
        self._lazy_session.close_for_successor()
        self._loaders.forget()
        self.recorder.checkpoints.hand_over()
        callbacks = self._with_probe(as_list(given))
        if len(callbacks) > len(as_list(given)):
            self._joined += 1
            if self._joined == 1:
                self._lazy_session.say(sentence("found a paddle.Model, and joined its callbacks"))
        return callbacks

    def _why_nothing(self, failed: bool) -> str | None:
        """Return the reason why nothing was recorded, or None if something was."""
        recorder = self.recorder
        has_steps = sum(recorder.next_step.values()) > self._earlier_steps
        if recorder.root is not None and (has_steps or recorder.root is not self._earlier_run):
            return None
        if self._saw_another_probe:
            return sentence("the script has a Probe of its own, which was left to do the recording")
        if failed:
            return sentence("an error ended the script before a step could be kept")
        if self._programs.unseen is not None:
            return sentence(
                "{method} runs its steps inside Paddle, out of a Probe's sight",
                method=self._programs.unseen,
            )
        if is_launched() and not paddle.distributed.is_initialized():
            return sentence(
                "this is one of several ranks, and init_parallel_env() never joined them"
            )
        if self._dynamic.saw_a_call:
            return sentence("no batch of a DataLoader reached a network, and none was trained")
        if self._loaders.passes:
            return sentence(
                "a DataLoader was read, but no layer with weights ran and no program was fed"
            )
        return sentence(
            "no layer with weights ran and no program was fed, in this process. Processes that the "
            "script starts are not probed"
        )


def _first_cause(error: BaseException | None) -> BaseException | None:
    """Return the exception that a `SystemExit` was raised while handling, or else `error`.

    A script may catch the error of a step, and exit with a status of its own.
    """
    if isinstance(error, SystemExit) and isinstance(error.__context__, Exception):
        return error.__context__
    return error


def _importing_zlib_first(command_line: Callable[..., list[str]], /, **options: Any) -> list[str]:
    """Return the command of a spawned rank, which imports the script before this package.

    With Paddle 2.6's GPU wheel, zlib crashes if it is imported after Paddle.
    """
    *start, code, flag = command_line(**options)
    first = "import zlib; " if start[-1:] == ["-c"] else ""  # untranslated
    return [*start, first + code, flag]
