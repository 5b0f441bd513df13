"""Runs a callable as device graphs: one for each kind of call and each state of its modules."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from opbuild import _torch
from opbuild.errors import InputError, UnsupportedError
from opbuild.models.graphs.recording import Lane, Recording, check_results
from opbuild.models.graphs.scan import Caller
from opbuild.models.graphs.state import Snapshot, State
from opbuild.models.graphs.tree import NotCapturableError, Outline, flatten, rebuild
from opbuild.plugin.accelerator import Accelerator
from opbuild.plugin.selection import get_accelerator

__all__ = ["GraphRunner", "GraphStats"]

_log = logging.getLogger("opbuild.graphs")

# Runners share each device's pool and may close one another's graphs, so they share a lock.
_lock = threading.Lock()
_lane = functools.cache(Lane)
_LOCK_WAIT_S = 2.0  # Then run eagerly: the holder may be compiling, or waiting for this thread.
_MAX_STATES = 8
_PAYOFF_REPLAYS = 16  # A graph dropped after fewer replays was not worth its capture.
_MAX_PATIENCE = 64
_RESTLESS_CALLS = 8
# What chooses kernels and precision, besides autocast.
_SETTINGS = (
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    torch.get_default_dtype,
    *_torch.BACKEND_SETTINGS,
)


class _Thread(threading.local):
    recording = False


_thread = _Thread()


def _free_the_lock_of_a_lost_thread() -> None:
    # The thread that forks can hold the lock only from inside the call that it records.
    if _lock.locked() and not _thread.recording:
        _lock.release()


os.register_at_fork(after_in_child=_free_the_lock_of_a_lost_thread)


def in_foreign_capture() -> bool:
    """Tell whether this thread records a graph that, being no runner's, watches nothing."""
    return not _thread.recording and get_accelerator().is_capturing()


@contextlib.contextmanager
def between_replays() -> Iterator[None]:
    """Hold off other threads' replays and captures, as while a weight moves."""
    locked = not _thread.recording and _lock.acquire(timeout=_LOCK_WAIT_S)
    try:
        yield
    finally:
        if locked:
            _lock.release()


@dataclass(frozen=True)
class GraphStats:
    """What a runner has done so far."""

    graphs: int
    """How many it holds now."""
    captures: int
    replays: int
    eager_calls: int
    reasons: tuple[str, ...]
    """Why calls could not be captured, as warned."""


class _Call(NamedTuple):
    key: Hashable
    outline: Outline
    tensors: list[torch.Tensor]
    device: torch.device
    accelerator: Accelerator


class GraphRunner(Caller):
    """Calls a module or a function, replaying a captured graph whenever that gives the same result.

    A call runs eagerly the first time, is captured the second and replayed from then on. Where the
    accelerator has no graphs, and when gradients are needed, it is an ordinary call.

    Args:
        function: What to call. The modules, tensors and values that it reaches through attributes,
            closures and global names are watched, and a change to any of them takes effect.
        watch: More objects to watch, which `function` reaches in some other way.
        max_graphs: How many graphs to keep. The least recently used goes first.
    """

    _adapt: Callable[..., object] = staticmethod(lambda args, kwargs: (args, kwargs))
    """Gives equivalent arguments that suit a graph better."""

    def __init__(
        self, function: Callable[..., Any], *, watch: Iterable[object] = (), max_graphs: int = 16
    ) -> None:
        if not callable(function):
            raise InputError(
                f"GraphRunner takes a module or a function; got {type(function).__name__}."
            )
        if type(max_graphs) is not int or max_graphs < 1:
            raise InputError(f"max_graphs must be a whole number of 1 or more; got {max_graphs!r}.")
        self._function = function
        single = isinstance(watch, torch.nn.Module | torch.Tensor)
        self._watch = (watch,) if single else (*watch,)
        self._max_graphs = max_graphs
        self._name = getattr(function, "__qualname__", type(function).__name__)
        self._start()

    def _roots(self) -> tuple[object, ...]:
        return self._function, *self._watch

    def _start(self) -> None:
        self._accelerator: tuple[Accelerator | None, bool] = None, False
        self._snapshot: Snapshot | None = None
        self._states: OrderedDict[Hashable, State] = OrderedDict()
        self._recordings: OrderedDict[tuple[State, Hashable], Recording] = OrderedDict()
        self._unburied = False
        self._reasons: dict[str, None] = {}
        self._captures = self._replays = self._eager_calls = self._wasted = self._restless = 0

    def __getstate__(self) -> dict[str, Any]:
        # A copy has weights of its own, so it captures graphs of its own.
        blank = object.__new__(GraphRunner)
        blank._start()
        return {name: value for name, value in vars(self).items() if name not in vars(blank)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    @property
    def stats(self) -> GraphStats:
        """The counts so far, and the reasons for running eagerly."""
        graphs = sum(each.graph is not None for each in list(self._recordings.values()))
        return GraphStats(
            graphs, self._captures, self._replays, self._eager_calls, (*self._reasons,)
        )

    def release(self) -> None:
        """Free the graphs and give their memory back to the device. Later calls capture anew."""
        if _thread.recording:
            raise InputError("release() was called during a capture. Call it between two calls.")
        with _lock:
            lanes = {recording.lane for recording in self._recordings.values()}
            for lane in lanes:
                lane.drop_pool()
            self._recordings.clear()
            self._states.clear()
            self._snapshot, self._wasted = None, 0
            for lane in lanes:
                lane.accelerator.empty_cache()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return what the function returns. Tensors in the result are the caller's to keep."""
        if torch.compiler.is_compiling():
            return self._function(*args, **kwargs)
        call = self._describe(args, kwargs)
        snapshot = None
        if call is not None and _lock.acquire(timeout=_LOCK_WAIT_S):
            try:
                done, result = self._run_graph(call)
            finally:
                _lock.release()
            if done:
                return result
            snapshot = result
        self._eager_calls += 1
        result = self._function(*args, **kwargs)
        if call is not None and snapshot is not None:
            self._review(call, snapshot, self._adapt(args, kwargs), result)
        return result

    def _objection(self, snapshot: Snapshot) -> str | None:
        """Say what in the state rules out graphs."""
        return snapshot.obstacle

    def _warn(self, reason: str) -> None:
        if reason not in self._reasons:
            self._reasons[reason] = None
            _log.warning("%s runs without graphs because %s.", self._name, reason)

    def _describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
        """Return the call's key and tensors, or None if it has to be an ordinary call."""
        accelerator = get_accelerator()
        known, has_graphs = self._accelerator
        if accelerator is not known:
            has_graphs = accelerator.supports("graphs") and accelerator.is_available()
            self._accelerator = accelerator, has_graphs
        if (
            not has_graphs
            or _thread.recording
            or _torch.is_observed()
            or accelerator.is_capturing()
        ):
            return None
        try:
            outline, tensors = flatten(self._adapt(args, kwargs), "arguments")
        except NotCapturableError as error:
            self._warn(str(error))
            return None
        device_type = accelerator.device_type
        devices = {tensor.device for tensor in tensors}
        if len(devices) > 1:
            self._warn(f"its arguments are on {' and '.join(sorted(map(str, devices)))}")
            return None
        device = devices.pop() if devices else torch.device(accelerator.current_device_name())
        if device.type != device_type:
            return None
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return None
        autocast = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)
        key = outline, device, accelerator, autocast, *[get() for get in _SETTINGS]
        return _Call(key, outline, tensors, device, accelerator)

    def _run_graph(self, call: _Call) -> tuple[bool, Any]:
        """Return True and the result, or False and the snapshot if a capture may follow."""
        if self._unburied:
            self._bury()
        snapshot, early = self._snapshot, []
        if snapshot is None or not snapshot.memory_holds():
            snapshot = self._rescan()
        else:
            # The device gets to work while the host finishes the check, unless unknown code may
            # index by rules that `memory_holds` does not cover.
            recording = self._recordings.get((snapshot.state, call.key))
            if (
                recording
                and recording.pure
                and not (snapshot.foreign or snapshot.needs_gradients())
            ):
                early = [recording.replay(call.tensors)]
            if not snapshot.rest_holds():
                snapshot, early = self._rescan(), []

        state = snapshot.state
        if not early and (call.key in state.refused or snapshot.needs_gradients()):
            return False, None
        recording = self._recordings.get((state, call.key))
        if recording is not None and recording.graph is not None:
            self._recordings.move_to_end((state, call.key))
            self._replays += 1
            recording.replays += 1
            if recording.replays == _PAYOFF_REPLAYS:
                self._wasted = 0
            return True, early[0] if early else recording.replay(call.tensors)
        elsewhere = snapshot.devices - {call.device}
        objection = self._objection(snapshot) or _lack_of_torch()
        if objection or elsewhere:
            self._warn(objection or f"it holds tensors on {min(map(str, elsewhere))}")
            return False, None
        patience = min(2 ** max(self._wasted - 1, 0), _MAX_PATIENCE)
        if recording is None and state.sightings(call.key) < patience:
            return False, snapshot
        return True, self._record(call, snapshot, is_new=recording is None)

    def _review(self, call: _Call, snapshot: Snapshot, arguments: object, result: object) -> None:
        """After an eager call, note whether a replay could have stood in for it."""
        state, refusal = snapshot.state, None
        try:
            check_results(result, call.device)
            if flatten(arguments, "arguments")[0] != call.outline:
                refusal = "it changes its arguments"
        except NotCapturableError as error:
            refusal = str(error)
        if not _lock.acquire(timeout=_LOCK_WAIT_S):
            return
        try:
            if not snapshot.holds() and self._rescan().state is not state:
                self._restless += 1
                if self._restless == _RESTLESS_CALLS:
                    self._warn("each call changes its attributes, which a replay would not do")
                return
            self._restless = 0
            state.saw(call.key)
            if refusal:
                self._refuse(state, call, refusal)
        finally:
            _lock.release()

    def _refuse(self, state: State, call: _Call, reason: str) -> None:
        state.refused.add(call.key)
        self._warn(reason)

    def _record(self, call: _Call, snapshot: Snapshot, is_new: bool) -> Any:
        def invoke(buffers: Sequence[torch.Tensor]) -> object:
            args, kwargs = rebuild(call.outline, buffers)
            return self._function(*args, **kwargs)

        state = snapshot.state
        self._recordings.pop((state, call.key), None)
        if len(self._recordings) >= self._max_graphs:
            self._drop([next(iter(self._recordings))])
        recording = Recording(_lane(call.accelerator, call.device))
        _thread.recording = True
        try:
            # Only a new call may drop the pool, so a steady set of calls settles.
            result = recording.record(invoke, call.tensors, snapshot.tensors, may_drop_pool=is_new)
        finally:
            _thread.recording = False
        if recording.failure is not None:
            self._refuse(state, call, recording.failure)
        elif not snapshot.holds() and self._rescan().state is not state:
            recording.close()
            state.forget(call.key)
        else:
            self._recordings[state, call.key] = recording
            self._captures += 1
        return result

    def _drop(self, entries: list[tuple[State, Hashable]]) -> None:
        if entries and all(self._recordings[entry].replays < _PAYOFF_REPLAYS for entry in entries):
            self._wasted = min(self._wasted + 1, _MAX_PATIENCE)
        for state, key in entries:
            self._recordings.pop((state, key)).close()
            state.forget(key)

    def _rescan(self) -> Snapshot:
        # The old snapshot may be the last holder of weights that have been removed.
        self._snapshot = None
        scan = Snapshot(self._roots())
        self._bury()
        tokens, identities = scan.take_description()
        state = self._states.pop(tokens, None) or State(identities, _undertaker(self))
        self._states[tokens] = state
        if len(self._states) > _MAX_STATES:
            next(iter(self._states.values())).dead = True
            self._bury()
        scan.state, self._snapshot = state, scan
        return scan

    def _bury(self) -> None:
        """Drop what belongs to states that cannot come back."""
        self._unburied = False
        if self._snapshot is not None and self._snapshot.state.dead:
            self._snapshot = None
        self._drop([entry for entry in self._recordings if entry[0].dead])
        for tokens in [tokens for tokens, state in self._states.items() if state.dead]:
            del self._states[tokens]


def _lack_of_torch() -> str | None:
    try:
        _ = _torch.version_of
    except UnsupportedError as error:
        return str(error).partition("\n")[0].rstrip(".")
    return None


def _undertaker(runner: GraphRunner) -> Callable[[], None]:
    """Return a callback for freed weights: `model.to("cpu")` then frees the graphs at once."""
    reference = weakref.ref(runner)

    def bury() -> None:
        owner = reference()
        if owner is None:
            return
        owner._unburied = True
        # It can fire anywhere, even inside a capture. If now is a bad time, the next call does it.
        if not _lock.acquire(blocking=False):
            return
        try:
            accelerator, has_graphs = owner._accelerator
            if not (accelerator and has_graphs and accelerator.is_capturing()):
                owner._bury()
        finally:
            _lock.release()

    return bury
