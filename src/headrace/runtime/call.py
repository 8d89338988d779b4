"""One way into a graph: given feeds, fetches and targets."""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from headrace.backends.interface import Cancellation
from headrace.dtypes import Array
from headrace.errors import (
    PYTHON_ERRORS,
    InvalidArgumentError,
    UnimplementedError,
    translate_errors,
    translated,
)
from headrace.forking import new_lock
from headrace.graph.dead import DEAD
from headrace.graph.model import PLACEHOLDERS, Function, Port
from headrace.lower.expectations import Place
from headrace.ops.resources import Reference
from headrace.runtime.log import Log
from headrace.runtime.plan import Plan
from headrace.runtime.session import CallState, Session

if TYPE_CHECKING:
    from headrace.ops.schedule import Schedule

T = TypeVar("T")


class UnfedError(InvalidArgumentError):
    """A call needs a placeholder that it does not feed."""


class Call:
    @translate_errors()
    def __init__(
        self,
        session: Session,
        feeds: Sequence[Port],
        fetches: Sequence[Port],
        targets: Sequence[str] = (),
        *,
        log: Log | None = None,
        on_host: bool = False,
    ) -> None:
        self.log = log or Log()
        self.session, self._fetches, self._on_host = session, fetches, on_host
        self._feeds, self._targets = feeds, targets
        self._order: list[int] | None = None
        with new_lock():  # a child that was forked now would find modules half imported
            self.plan = Plan(
                session,
                (tuple(feeds), tuple(fetches), tuple(targets)),
                self._schedule,
                on_host=on_host,
                is_whole_call=True,
                open_sizes=self._open_sizes,
            )
        if not self.plan.is_from_cache:
            self.plan.keep()

    @functools.cached_property
    def function(self) -> Function:
        from headrace.optimize.prune import extract

        return extract(self.session.graph, self._feeds, self._fetches, self._targets)

    def _schedule(self) -> Schedule:
        from headrace.runtime.steps import UnsupportedStep
        from headrace.runtime.support import certain_steps

        # Refuse what must fail before anything has run, or changed a variable.
        schedule = self.session.prepare(self.function)
        certain = certain_steps(schedule)
        if any(isinstance(step, UnsupportedStep) for step in certain):
            raise self._unsupported()  # type: ignore[misc]
        if unfed := [step.node.name for step in certain if step.node.op in PLACEHOLDERS]:
            raise UnfedError(f"the call needs a value for {', '.join(map(repr, unfed))}")
        return schedule

    def _open_sizes(self, schedule: Schedule) -> list[Place]:
        return [
            Place(Port(name), axis)
            for name, port in zip(schedule.function.arguments, self._feeds)
            for axis, size in enumerate(self.session.feed(port, name).shape or ())
            if size is None
        ]

    def _unsupported(self) -> UnimplementedError | None:
        from headrace.runtime.support import unsupported_error

        return unsupported_error(self.function, self.session.graph.library)

    def taking(self, feeds: Sequence[Port]) -> Call:
        """The same call and programs, with its arguments in another order."""
        other = copy.copy(self)
        position = {port: i for i, port in enumerate(feeds)}
        other._order = None if feeds == self._feeds else [position[port] for port in self._feeds]
        return other

    def in_session(self, session: Session) -> Call:
        other = Call(session, self._feeds, self._fetches, self._targets)
        other._order, other.plan.open_now = self._order, self.plan.open_now
        return other

    def in_own_order(self, arguments: Sequence[T]) -> Sequence[T]:
        return arguments if self._order is None else [arguments[i] for i in self._order]

    def __call__(self, arguments: Sequence[Array]) -> list[Array]:
        """The results belong to the caller."""
        session, arguments = self.session, self.in_own_order(arguments)
        state = session.state
        state.log, state.on_host = self.log, self._on_host
        try:
            if session.settings.timeout or self.plan.record.writes:
                results = self._run_guarded(arguments)
            else:
                results = self.plan.run(arguments)
        except UnimplementedError as error:
            raise (self._unsupported() or error) from None
        except PYTHON_ERRORS as problem:
            raise translated(problem) from problem
        finally:
            if session.unsaved:
                session.save_plans()
        seen = {*map(id, arguments)}
        for i, x in enumerate(results):
            is_fresh = type(x) is np.ndarray and x.base is None and x.flags.writeable
            if not is_fresh or id(x) in seen:
                results[i] = self._owned(self._fetches[i], x)
            seen.add(id(x))
        return results

    def _run_guarded(self, arguments: Sequence[Array]) -> list[Any]:
        session, timer = self.session, None
        if session.settings.timeout and not self._on_host:
            session.state.cancellation = Cancellation()
            seconds = min(session.settings.timeout, threading.TIMEOUT_MAX)
            timer = threading.Timer(seconds, session.state.cancellation.cancel)
            timer.start()
        try:
            if not self.plan.record.writes:
                return self.plan.run(arguments)
            with session.store.lock:
                results = self.plan.run(arguments)
                return [x.variable.read() if isinstance(x, Reference) else x for x in results]
        finally:
            if timer:
                timer.cancel()
                session.state.cancellation = CallState.cancellation

    @staticmethod
    def _owned(port: Port, value: Any) -> Array:
        if isinstance(value, Reference):
            value = value.variable.read()
        if value is DEAD:
            raise InvalidArgumentError(f"tensor {port} is in a branch that was not taken")
        if not isinstance(value, np.ndarray):
            raise InvalidArgumentError(f"{port} is a resource or a variant, not a tensor")
        try:
            return np.array(value, order="C")
        except MemoryError as problem:
            raise translated(problem) from None
