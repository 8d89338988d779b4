"""Values whose derivative under JAX is not that of their arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from headrace.errors import UnimplementedError


def with_gradient(x: Array, *sources: Array, refusal: str) -> Array:
    """`x` with another derivative or, given a refusal, with an error in its place.

    It is that of the only source, or else the sources are pairs of an operand and its slope.
    """
    x = lax.stop_gradient(x)
    if refusal:
        return _refusing(refusal, x, sources)
    return _following(x, *sources) if sources else x


@jax.custom_jvp
def _following(x: Array, *sources: Array) -> Array:
    return x


@_following.defjvp
def _tangent(primals: Any, tangents: Any) -> tuple[Array, Array]:
    terms = [slope * tangent for tangent, slope in zip(tangents[1::2], primals[2::2])]
    return _following(*primals), reduce(lax.add, terms) if terms else tangents[1]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _refusing(refusal: str, x: Array, sources: Any) -> Array:
    return x


def _refuse(refusal: str, _: None, gradient: Any) -> tuple[None, None]:
    """On the way back, because only there it shows whether the gradient passes through it."""
    if not isinstance(gradient, SymbolicZero):
        raise UnimplementedError(refusal)
    return None, None


_refusing.defvjp(lambda refusal, x, sources: (x.value, None), _refuse, symbolic_zeros=True)

RULES: dict[str, Callable[..., Any]] = {"with_gradient": with_gradient}
