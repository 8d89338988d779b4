"""Lowers a node that compares sizes which have no value until the program runs.

Lowerings compare sizes as if they were ints. Where the facts do not settle a comparison, the node
is lowered for each answer. If one answer makes it raise, the comparison becomes a `check` with that
error. Otherwise it becomes a `case`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from headrace import dtypes
from headrace.errors import MODEL_ERRORS, Error, without_node
from headrace.graph.model import Node
from headrace.ir.builder import Builder
from headrace.ir.core import NeedsValue, NotCompilable, Value
from headrace.ir.facts import Question, Undecided
from headrace.ir.failure import Failure, literal
from headrace.ir.sizes import Sym
from headrace.ops.flow import carry

_MAX_QUESTIONS = 64
_MAX_CASES = 8


class Decider:
    """`named` has the sizes that an error's message may show, by their text."""

    def __init__(
        self, b: Builder, node: Node, lower: Callable[[], list[Any]], named: Mapping[str, Sym]
    ) -> None:
        self._b, self._node, self._lower, self._named = b, node, lower, named
        self._questions = self._cases = 0

    def lower(self) -> list[Any]:
        b = self._b
        while True:
            mark = b.mark()
            try:
                return self._lower()
            except Undecided as undecided:
                question = undecided.question
            # What it has built so far stays, as that binds the sizes. The next try shares it.
            self._questions += 1
            is_stuck = self._questions > _MAX_QUESTIONS or b.has_written_since(mark)
            if is_stuck or not b.defines(question.size.computed):
                raise NeedsValue("it depends on a size that is computed at run time")
            b.node, b.node_op = self._node.name, self._node.op
            if not any(self._is_checked(question, answer) for answer in (True, False)):
                return self._both_ways(question)

    def _holds(self, question: Question, answer: bool) -> Value:
        size = self._b.const(question.size, dtypes.INT64)
        holds = self._b.equal(size, 0) if question.relation == "==" else size >= 0
        return holds if answer else ~holds

    def _is_checked(self, question: Question, answer: bool) -> bool:
        """If the node fails on this answer, adds a check that the answer is the other."""
        try:
            with self._b.nested():
                self._b.facts.assume(question, answer)
                self._lower()
        except NotCompilable:
            return False
        except MODEL_ERRORS as error:
            self._check(question, not answer, error)
            return True
        return False

    def _check(self, question: Question, answer: bool, error: Error) -> None:
        if error.node != self._node.name:
            raise error  # it may be in a body that never runs
        b, details = self._b, list[Value]()
        shown = [text for text, x in self._named.items() if text in without_node(error)]
        shown = [text for text in shown if b.defines(self._named[text].computed)]
        pattern = "|".join(map(re.escape, sorted(shown, key=len, reverse=True)))

        def slot(match: re.Match[str]) -> str:
            details.append(b.const(self._named[match[0]], dtypes.INT64))
            return "{}"

        template = literal(without_node(error))
        template = re.sub(rf"(?<!\w)(?:{pattern})(?!\w)", slot, template) if shown else template
        failure = Failure(type(error), template, self._node.name, self._node.op)
        b.fail_unless(self._holds(question, answer), failure, details)
        b.facts.assume(question, answer)

    def _both_ways(self, question: Question) -> list[Any]:
        self._cases += 1
        if self._cases > _MAX_CASES:
            raise NeedsValue("it depends in too many ways on sizes that are computed at run time")
        index = self._b.convert(self._holds(question, True), dtypes.INT32)
        latest = False

        def branch(answer: bool) -> list[Any]:
            nonlocal latest
            latest = answer
            self._b.facts.assume(question, answer)
            return self.lower()

        try:
            return carry.choose(self._b, index, [partial(branch, False), partial(branch, True)])
        except MODEL_ERRORS as error:  # after further questions, all of whose answers fail
            self._check(question, not latest, error)
        except NotCompilable as refusal:
            raise NeedsValue(str(refusal)) from None
        return self.lower()
