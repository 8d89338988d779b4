"""A program as part of the user's own JAX computation, or as a StableHLO module."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from headrace.backends.xla.tracing import Checks, Outcome, Verdict, trace
from headrace.dtypes import DType
from headrace.ir.core import Program


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def converted(value: Any, dtype: DType) -> jax.Array:
    with jax.enable_x64(True):
        return jnp.asarray(value, dtype)


class Embedded:
    """For a program with no symbolic size."""

    def __init__(self, program: Program) -> None:
        self._program, self.checks = program, Checks(program)
        self._jitted = jax.jit(self.trace)

    def trace(self, arguments: Sequence[Any]) -> Outcome:
        given = dict(zip(self._program.body.parameters, arguments, strict=True))
        return trace(self._program, self.checks, given, {}, counts_trips=True)

    def __call__(self, arguments: Sequence[Any]) -> list[jax.Array]:
        with jax.enable_x64(True):
            results: list[jax.Array]
            results, _, verdict = self._jitted(arguments)
            if verdict is None:
                return results
            if not is_traced(verdict.status):
                self._raise_if_failed(verdict)
                return results
            # JAX drops a callback that nothing depends on.
            passed = lax.cond(verdict.status == 0, lambda _: True, self._ask_host, verdict)
            return [jnp.where(passed, x, jnp.zeros_like(x)) for x in results]

    def _ask_host(self, verdict: Verdict) -> Any:
        answer = jax.ShapeDtypeStruct((), bool)
        # As bytes, because JAX narrows a callback's 64-bit arguments.
        details = [_bytes_of(x) for x in verdict.details]
        kinds = [x.dtype for x in verdict.details]

        def on_host(status: Any, *details: Any) -> np.bool_:
            scalars = (np.frombuffer(np.asarray(x).tobytes(), t)[0] for x, t in zip(details, kinds))
            return self._raise_if_failed(Verdict(status, tuple(scalars)))

        return jax.pure_callback(
            on_host, answer, verdict.status, *details, vmap_method="sequential"
        )

    def _raise_if_failed(self, verdict: Verdict) -> np.bool_:
        if int(verdict.status):
            raise self.checks.exception(verdict)
        return np.True_


def _bytes_of(x: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(x):
        x = jnp.stack([x.real, x.imag])
    return x if x.dtype == bool else lax.bitcast_convert_type(x, np.uint8)


def stablehlo(function: Callable[..., Any], examples: Sequence[Any]) -> tuple[bytes, Sequence[Any]]:
    """A portable artifact, whose `main` takes even unused arguments, and its results' types."""
    with jax.enable_x64(True), _without_source_paths():
        specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in examples]
        exported = jax.export.export(jax.jit(function, keep_unused=True), platforms=["cpu"])(*specs)
        return bytes(exported.mlir_module_serialized), exported.out_avals


@contextmanager
def _without_source_paths() -> Iterator[None]:
    option = "jax_traceback_in_locations_limit"
    before = getattr(jax.config, option)
    jax.config.update(option, 0)
    try:
        yield
    finally:
        jax.config.update(option, before)
