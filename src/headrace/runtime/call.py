"""A call of a graph, for one set of feeds, fetches and targets."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.artifact.input_guards import InputDim
from headrace.backends.interface import Deadline, NotBytes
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
from headrace.runtime.call_context import NO_DEADLINE
from headrace.runtime.feeds import Feed
from headrace.runtime.function import CompiledFunction, InterpretedFunction, PreparedFunction
from headrace.runtime.log import Log
from headrace.runtime.session import Session
from headrace.state.resources import dereferenced

if TYPE_CHECKING:
    from headrace.ops.schedule import Schedule


class UnfedError(InvalidArgumentError):
    """A call needs a placeholder that it does not feed."""


class Call:
    """With `labels`, the feeds' names for the user, it converts and checks what it is given.

    Calls that differ in `variant` keep their programs apart in the cache.
    """

    @translate_errors()
    def __init__(
        self,
        session: Session,
        feeds: Sequence[Port],
        fetches: Sequence[Port],
        targets: Sequence[str] = (),
        *,
        labels: Sequence[str] = (),
        log: Log | None = None,
        on_host: bool = False,
        variant: str = "",
    ) -> None:
        self.log = log or Log()
        self.session, self.ports, self._fetches, self._targets = session, feeds, fetches, targets
        with new_lock():  # a child that was forked now would find modules half imported
            self.prepared: PreparedFunction = (
                InterpretedFunction if on_host else CompiledFunction
            )(
                session,
                (tuple(feeds), tuple(fetches), tuple(targets), variant),
                self._schedule,
                is_whole_call=True,
                open_sizes=self._open_sizes,
            )
        self.feeds = [*map(session.feed, feeds, labels)]
        self._takes_strings = any(feed.dtype.hasobject for feed in self.feeds)
        is_plain = not (on_host or session.settings.timeout)  # which needs a deadline
        self._find = self.compiled.first.find if is_plain else lambda _: None

    @property
    def compiled(self) -> CompiledFunction:
        assert isinstance(self.prepared, CompiledFunction)
        return self.prepared

    @functools.cached_property
    def function(self) -> Function:
        from headrace.graph.passes.prune import extract

        return extract(self.session.graph, self.ports, self._fetches, self._targets)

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

    def _open_sizes(self, schedule: Schedule) -> list[InputDim]:
        return [
            InputDim(Port(name), axis)
            for name, port in zip(schedule.function.arguments, self.ports)
            for axis, size in enumerate(self.session.feed(port, name).shape or ())
            if size is None
        ]

    def _unsupported(self) -> UnimplementedError | None:
        from headrace.runtime.support import unsupported_error

        return unsupported_error(self.function, self.session.graph.library)

    def in_session(self, session: Session) -> Call:
        labels = [feed.label for feed in self.feeds]
        return Call(session, self.ports, self._fetches, self._targets, labels=labels)

    def __call__(self, arguments: Sequence[Any]) -> list[Array]:
        """The results belong to the caller."""
        try:
            choice = self._find(arguments)  # arrays of these dtypes and shapes have been checked
            if choice and choice.needs_no_checks:
                try:
                    if (results := choice.run(arguments, NO_DEADLINE)) is not None:
                        return results
                except NotBytes:
                    pass  # they are converted below, or refused
            if not choice or self._takes_strings:
                arguments = [*map(Feed.convert, self.feeds, arguments)] or arguments
            return self._in_context(arguments)
        except UnimplementedError as error:
            raise (self._unsupported() or error) from None
        except PYTHON_ERRORS as problem:
            raise translated(problem) from problem

    def until(self, deadline: Deadline, arguments: Sequence[Array]) -> list[Array]:
        """For a server: the arrays have the feeds' dtypes, but any shapes, as in a TF1 session."""
        state = self.session.state
        outer, state.deadline = state.deadline, deadline
        try:
            deadline.check()
            return self._in_context(arguments)
        except UnimplementedError as error:
            raise (self._unsupported() or error) from None
        except PYTHON_ERRORS as problem:
            raise translated(problem) from problem
        finally:
            state.deadline = outer

    def if_ready(self, deadline: Deadline, arguments: Sequence[Array]) -> list[Array] | None:
        """As `until`, but None if it would have to compile, take a lock or call into Python."""
        choice = self._find(arguments)
        if not (choice and choice.needs_no_checks) or self.prepared.record.writes:
            return None
        return choice.run(arguments, deadline)

    def _in_context(self, arguments: Sequence[Any]) -> list[Array]:
        session, prepared, state = self.session, self.prepared, self.session.state
        outer = state.log, state.on_host, state.deadline
        state.log, state.on_host = self.log, not isinstance(prepared, CompiledFunction)
        try:
            if isinstance(prepared, CompiledFunction):
                first = prepared.first
                choice = first.find(arguments) or first.choose(arguments, NO_DEADLINE)
                if session.settings.timeout:
                    state.deadline = Deadline(session.settings.timeout)
                if choice.is_self_contained:
                    if (results := choice.run(arguments, state.deadline)) is not None:
                        return list(results)
                    first.forget_choices()
                elif prepared.record.writes:  # before the lock, which other calls need
                    choice.specialization.prepare(state.deadline)
            if prepared.record.writes:
                with session.store.lock:
                    results = [*map(dereferenced, prepared.run(arguments))]
            else:
                results = [*map(dereferenced, prepared.run(arguments))]
        finally:
            state.log, state.on_host, state.deadline = outer
            if session.unsaved:
                session.save_records()
        seen = {*map(id, arguments)}
        for i, x in enumerate(results):
            is_fresh = type(x) is np.ndarray and x.base is None and x.flags.writeable
            if not is_fresh or id(x) in seen:
                results[i] = _owned(self._fetches[i], x)
            seen.add(id(x))
        return results


def _owned(port: Port, value: Any) -> Array:
    if value is DEAD:
        raise InvalidArgumentError(f"tensor {port} is in a branch that was not taken")
    if not isinstance(value, np.ndarray):
        raise InvalidArgumentError(f"{port} is a resource or a variant, not a tensor")
    return np.array(value, order="C")
