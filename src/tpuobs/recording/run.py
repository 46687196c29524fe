"""The `Run` that training code holds. Its methods only enqueue."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from threading import get_ident
from time import monotonic
from typing import Any, Self, TypeVar

from tpuobs.model import limits, parsing
from tpuobs.model.errors import SettingError
from tpuobs.model.records import Labels, as_labels
from tpuobs.model.settings import PARSERS
from tpuobs.recording import values as sorting
from tpuobs.recording.exits import ExitWatch, at_child_exit
from tpuobs.recording.inbox import ARRAY_BYTES, ITEM_BYTES, LOG, NUMBERS, SPAN, VALUE_BYTES
from tpuobs.recording.marks import PhaseMark, StepMark
from tpuobs.recording.profile_block import ProfileBlock
from tpuobs.recording.session import Session
from tpuobs.recording.tracer import TraceOptions
from tpuobs.recording.windows import Window

T = TypeVar("T")

_MEASURES = ("loss", "tokens_per_step", "examples_per_step", "flops_per_step", "peak_flops")
_LATE_SETTINGS = (*_MEASURES, "hang_timeout", "close_timeout")

open_runs: list[Run] = []


def _disown_after_fork() -> None:
    """A forked loader has none of our threads, and must not close its parent's run."""
    for run in open_runs:
        run._session = None
    open_runs.clear()


os.register_at_fork(after_in_child=_disown_after_fork)


class Run:
    """An open run. Get one from `tpuobs.run`. Once it is closed, its methods do nothing."""

    def __init__(self, run_id: str) -> None:
        self._id = run_id
        self._session: Session | None = None
        self._exit_watch = ExitWatch()
        self._cancel_child_hook: Callable[[], None] | None = None
        self._opener = get_ident()
        self._closing = threading.Lock()

    @property
    def id(self) -> str:
        """The id that `tpuobs.load` and the commands take."""
        return self._id

    def log(
        self, values: Any, step: Any = None, *, labels: Mapping[str, object] | None = None
    ) -> None:
        """Records a dict of numbers, arrays or further dicts. It never waits for the device."""
        session = self._session
        if session is None:
            return
        try:
            at = monotonic()
            if self._exit_watch.exit is not None:
                self._exit_watch.forget_if_caught()
            # Between steps the caches are cold, and each builtin or call costs microseconds.
            is_plain = type(values) is dict and labels is None
            if is_plain:
                values = values.copy()
                for value in values.values():
                    if type(value) is not float and type(value) is not int:
                        is_plain = False
                        break
            if is_plain and values and (step is None or (type(step) is int and 0 <= step < 2**53)):
                if step is None:
                    step = session.numbering.implied(values, ())
                else:
                    session.numbering.given(step, values, ())
                cost = ITEM_BYTES + VALUE_BYTES * len(values)
                session.put((NUMBERS, cost, values, step, at, get_ident()))
            else:
                step = _log_anything(session, values, step, labels, at)
            if session.windows.watching and step is not None:
                session.windows.logged(step)
        except SettingError as error:
            session.faults.drop("bad_labels", f"{error} That call was not recorded.")
        except Exception as error:
            session.faults.internal("log a call", error)
        if session.faults.unraised:
            session.faults.raise_if_strict()

    def step(self, n: Any) -> AbstractContextManager[None]:
        """Marks a block as step `n`."""
        session = self._session
        if session is None:
            return nullcontext()
        if type(n) is not int or abs(n) > limits.LARGEST_STEP:
            n = session.numbering.read(n)
            session.faults.raise_if_strict()
            if n is None:
                return nullcontext()
            if type(n) is not int:
                message = (
                    "run.step() was given an array that is still being computed, so that step "
                    "is taken to follow the last. Pass a Python int."
                )
                session.faults.warn("pending_step", message)
                n = 0 if session.numbering.step is None else session.numbering.step + 1
        return StepMark(session, n)

    def phase(self, name: str) -> PhaseMark:
        """Marks a block as `data`, `eval`, `checkpoint`, `restore`, or any name of your own."""
        return PhaseMark(lambda: self._session, name)

    def batches(self, iterable: Iterable[T]) -> Iterator[T]:
        """Yields the loader's batches, timing each as the `data` phase."""
        began = monotonic()
        for batch in iterable:
            if session := self._session:
                session.put((SPAN, ITEM_BYTES, "data", began, monotonic(), get_ident()))
            yield batch
            began = monotonic()

    def event(self, name: str, /, **fields: Any) -> None:
        """Puts a note on the run's timeline."""
        if session := self._session:
            with session.faults.contained("record an event"):
                session.event(
                    sorting.name_of(name)[: limits.NAME_CHARACTERS], fields, source="user"
                )
            session.faults.raise_if_strict()

    def configure(self, config: Any = None, **settings: Any) -> None:
        """Adds to the config, or sets `loss`, a per-step amount, `peak_flops` or a timeout."""
        session = self._session
        if session is None:
            return
        for name, value in settings.items():
            try:
                if name not in _LATE_SETTINGS:
                    raise SettingError(f"configure() takes config, {', '.join(_LATE_SETTINGS)}.")
                if value is not None:
                    setattr(session.settings, name, parsing.parse(name, PARSERS[name], value))
            except SettingError as error:
                session.faults.drop("bad_setting", f"{name} was not set. {error}", key=name)
        with session.faults.contained("record the config"):
            if config is not None:
                session.note("config", config, limits.CONFIG_BYTES)
            chosen = {name: getattr(session.settings, name) for name in _MEASURES}
            if chosen := {name: value for name, value in chosen.items() if value is not None}:
                session.note("environment", {"settings": chosen})
        session.faults.raise_if_strict()

    def profile(
        self,
        name: str | None = None,
        *,
        ranks: Iterable[int] | None = None,
        host_tracer: int = 2,
        python_tracer: int = 0,
        options: Mapping[str, Any] | None = None,
    ) -> ProfileBlock:
        """Captures an XProf trace of a block, or of each call of a decorated function."""
        wanted = TraceOptions(name, ranks, host_tracer, python_tracer, options)
        return ProfileBlock(lambda: self._session, wanted)

    def profile_steps(
        self,
        start: int,
        stop: int,
        *,
        relative: bool = False,
        every: int | None = None,
        name: str | None = None,
        ranks: Iterable[int] | None = None,
        host_tracer: int = 2,
        python_tracer: int = 0,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """Captures steps `start` to `stop - 1`, and again `every` so many steps.

        With `relative`, they are counted from the next step, which suits a resumed run.
        """
        wanted = TraceOptions(name, ranks, host_tracer, python_tracer, options)
        start = parsing.parse("start", parsing.index, start)
        stop = parsing.parse("stop", parsing.index, stop)
        every = None if every is None else parsing.parse("every", parsing.count, every)
        if stop <= start or (every is not None and every < stop - start):
            raise SettingError("profile_steps needs start < stop, and every >= stop - start.")
        if session := self._session:
            session.windows.add(Window(start, stop, wanted, every, relative))
            if session.numbering.step is not None:
                session.windows.logged(session.numbering.step, again=True)

    def flush(self, timeout: float | None = None) -> bool:
        """Waits until everything logged is in the journal. False if the time ran out first."""
        session = self._session
        if session is None:
            return True
        written = session.recorder.flush(
            session.settings.close_timeout if timeout is None else timeout
        )
        session.faults.raise_if_strict()
        return written

    def finish(self) -> None:
        """Closes the run. A second call does nothing.

        While an exception is being raised or handled, the run ends as that exception says.
        """
        self._close(self._exit_watch.cause())

    def __enter__(self) -> Self:
        self._exit_watch.stop()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._close(error)

    def __repr__(self) -> str:
        return f"<tpuobs.Run {self._id}>"

    def _begin(self, session: Session) -> None:
        self._session = session
        self._exit_watch.start()
        self._cancel_child_hook = at_child_exit(self.finish)
        open_runs.append(self)
        self._close_first_at_exit()
        session.start()

    def _close_first_at_exit(self) -> None:
        """Exit hooks run newest first, and JAX's takes away the arrays that we still read."""
        atexit.unregister(self.finish)
        atexit.register(self.finish)

    def _close(self, error: BaseException | None) -> None:
        session = self._session
        # Never waits for the lock: a signal handler may call this in the middle of a close.
        if session is None or not self._closing.acquire(blocking=False):
            return
        self._session = None
        open_runs.remove(self)
        self._exit_watch.stop()
        atexit.unregister(self.finish)
        if self._cancel_child_hook:
            self._cancel_child_hook()
        with session.faults.contained("close the run"):
            session.close(error)
        if error is None:
            session.faults.raise_if_strict()


def _checked(labels: Mapping[str, object]) -> Labels:
    pairs = as_labels(labels)
    longest = max(len(text) for pair in pairs for text in pair)
    if len(pairs) > limits.LABELS_PER_SERIES or longest > limits.NAME_CHARACTERS:
        raise SettingError(
            f"a series has at most {limits.LABELS_PER_SERIES} labels, "
            f"of {limits.NAME_CHARACTERS} characters each."
        )
    return pairs


def _log_anything(
    session: Session, values: Any, step: Any, given_labels: Mapping[str, object] | None, at: float
) -> int | None:
    """Enqueues a call with arrays, labels or unusual types. Returns the step, if it is known."""
    found = sorting.Sorted(values, session.faults)
    keys, numbers = tuple(found.keys), tuple(found.numbers)
    pending: sorting.Pending | None = found.pending
    labels = _checked(given_labels) if given_labels else ()
    all_keys = (*keys, *pending.keys) if pending else keys
    if not all_keys:
        return None
    if step is None:
        step = session.numbering.implied(all_keys, labels)
    elif (step := session.numbering.read(step)) is None:
        return None
    elif type(step) is int:
        session.numbering.given(step, all_keys, labels)
    else:
        pending = pending or sorting.Pending()
        pending.arrays.append(step)
    cost = ITEM_BYTES + VALUE_BYTES * len(keys)
    if pending is None or not pending.arrays:
        pending = None
    else:
        cost += ARRAY_BYTES * len(pending.arrays)
        pending.logged_at, pending.watched = at, not pending.is_ready()
        pending.ready_at = None if pending.watched else at
    queued = session.put((LOG, cost, keys, numbers, pending, step, labels, at, get_ident()))
    if queued and pending is not None and pending.watched:
        session.clock.watch(pending)
    return step if type(step) is int else None
