"""Compiles programs with `jax.jit`, and calls them on JAX's default device."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import jax
import numpy as np

from headrace.backends.interface import Deadline, Host, Launch
from headrace.backends.xla.splitting import Split, fits_xla
from headrace.backends.xla.tracing import Checks, Outcome, trace
from headrace.dtypes import Array
from headrace.errors import InternalError, ResourceExhaustedError
from headrace.ir.core import Program, Role

_LARGEST_LITERAL = 4096
"""Elements. A larger constant is an argument: XLA would fold it slowly, and keep it per shape."""

_MAX_SHAPES = 64
"""For one program. The code for the sizes that were least lately chosen goes first."""


class XlaBackend:
    """One for each model. Its programs share their constants."""

    def __init__(self) -> None:
        self._constants = WeakValueDictionary[int, _Constant]()

    def compile(self, program: Program) -> Jitted | Split:
        if fits_xla(program.body.instructions):
            return Jitted(self, program)
        return Split(program, functools.partial(Jitted, self))

    def constant(self, array: Array) -> _Constant:
        """It stays on the device for as long as a program uses it."""
        if (found := self._constants.get(id(array))) is None:
            found = self._constants[id(array)] = _Constant(array, upload(array))
        return found


@dataclass(eq=False)
class _Constant:
    source: Array
    """Kept alive, because its identity is the key."""
    on_device: jax.Array


def upload(array: Array) -> jax.Array:
    with _on_device(), jax.ensure_compile_time_eval():  # the caller may be in a trace
        uploaded: jax.Array = jax.device_put(array)
        return uploaded


@contextmanager
def _on_device() -> Iterator[None]:
    try:
        with jax.enable_x64(True):  # or JAX narrows int64 and float64, silently
            yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error):
            raise ResourceExhaustedError(f"the device is out of memory: {error}") from None
        raise InternalError(f"XLA failed: {error}") from error


class Jitted:
    upload = staticmethod(upload)

    def __init__(self, backend: XlaBackend, program: Program) -> None:
        self._program, self._checks = program, Checks(program)
        body = program.body
        large = [
            each.results[0]
            for each in body.walk()
            if each.op == "constant" and each.attrs["value"].size > _LARGEST_LITERAL
        ]
        self._constants = [backend.constant(x.attrs["value"]) for x in large]
        parameters = list(zip(body.parameters, program.roles))
        others = [(x, role) for x, role in parameters if role is not Role.WEIGHT]
        weights = [x for x, role in parameters if role is Role.WEIGHT]
        self._arguments = [*large, *weights, *(x for x, _ in others)]
        self._states = [i for i, (_, role) in enumerate(others) if role is Role.STATE]
        self._has_loops = any(each.op == "while" for each in body.walk())
        self._launch_for = functools.lru_cache(_MAX_SHAPES)(self._build)

    def prepare(self, weights: Sequence[Array]) -> list[jax.Array]:
        return [*(x.on_device for x in self._constants), *map(upload, weights)]

    def specialize(self, symbols: Mapping[str, int]) -> Launch | int:
        failed = self._program.failed_guard(symbols)
        return self._launch_for(tuple(symbols.items())) if failed is None else failed

    def _build(self, symbols: tuple[tuple[str, int], ...]) -> Launch:
        @jax.jit
        def headrace_program(*arrays: jax.Array) -> Outcome:
            arguments = dict(zip(self._arguments, arrays, strict=True))
            outcome = trace(self._program, self._checks, arguments, dict(symbols))
            # JAX hands an argument back as it is, and on the CPU that is the caller's memory.
            return outcome._replace(states=[x.copy() for x in outcome.states])

        def launch(
            weights: Any, others: Iterable[Any], deadline: Deadline, host: Host | None
        ) -> list[Array]:
            deadline.check()
            arguments = list(others)
            variables = [arguments[i] for i in self._states]
            for i, variable in zip(self._states, variables):
                arguments[i] = variable.on_device(upload)
            with _on_device():
                outcome = headrace_program(*weights, *arguments)
                # A failure of the device must not reach the variables, nor a late read the inputs.
                jax.block_until_ready(outcome)
                for variable, content in zip(variables, outcome.states):
                    variable.assign_on_device(content)
                if outcome.verdict and int(outcome.verdict.status):
                    raise self._checks.exception(outcome.verdict)
                if self._has_loops:
                    deadline.check()
                return [np.array(x, order="C") for x in outcome.results]

        return launch
