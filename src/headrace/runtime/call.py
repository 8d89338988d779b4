"""One way into a graph: given feeds, fetches and targets."""

from __future__ import annotations

import copy
import threading
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from headrace.backends.interface import Cancellation
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError, UnimplementedError
from headrace.graph.control_flow import SWITCH
from headrace.graph.dead import DEAD
from headrace.graph.model import Port
from headrace.graph.traversal import descendants
from headrace.lower.expectations import Place
from headrace.ops.resources import Reference
from headrace.optimize.prune import extract
from headrace.runtime.feeds import Feed
from headrace.runtime.log import Log
from headrace.runtime.plan import Plan
from headrace.runtime.session import CallState, Session
from headrace.runtime.steps import UnsupportedStep
from headrace.runtime.support import unsupported_error

T = TypeVar("T")

_PLACEHOLDERS = frozenset({"Placeholder", "PlaceholderV2"})


class UnfedError(InvalidArgumentError):
    """A call needs a placeholder that it does not feed."""


class Call:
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
        self.function = extract(session.graph, feeds, fetches, targets)
        schedule = session.prepare(self.function)
        open_sizes = [
            Place(Port(name), axis)
            for name, port in zip(schedule.function.arguments, feeds)
            for axis, size in enumerate(Feed.of(session.graph, port, name).shape or ())
            if size is None
        ]
        self.plan = Plan(
            session, schedule, on_host=on_host, is_whole_call=True, open_sizes=open_sizes
        )
        self._refuse_what_must_fail()

    def _refuse_what_must_fail(self) -> None:
        """Before anything has run, or changed a variable."""
        steps = self.plan.schedule.steps
        conditional = descendants((step.node for step in steps), lambda node: node.op in SWITCH)
        certain = [step for step in steps if step.node.name not in conditional]
        if any(isinstance(step, UnsupportedStep) for step in certain):
            raise unsupported_error(self.function, self.session.graph.library)  # type: ignore[misc]
        unfed = [step.node.name for step in certain if step.node.op in _PLACEHOLDERS]
        if unfed:
            raise UnfedError(f"the call needs a value for {', '.join(map(repr, unfed))}")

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
            if session.settings.timeout or self.plan.schedule.writes:
                results = self._run_guarded(arguments)
            else:
                results = self.plan.run(arguments)
        except UnimplementedError as error:
            raise (unsupported_error(self.function, session.graph.library) or error) from None
        seen = set(map(id, arguments))
        for i, result in enumerate(results):
            if id(result) in seen or not _is_fresh(result):
                results[i] = self._owned(self._fetches[i], result)
            seen.add(id(result))
        return results

    def _run_guarded(self, arguments: Sequence[Array]) -> list[Any]:
        session, timer = self.session, None
        if session.settings.timeout and not self._on_host:
            session.state.cancellation = Cancellation()
            timer = threading.Timer(session.settings.timeout, session.state.cancellation.cancel)
            timer.start()
        try:
            if not self.plan.schedule.writes:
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
        return np.array(value, order="C")


def _is_fresh(value: Any) -> bool:
    return type(value) is np.ndarray and value.base is None and value.flags.writeable
