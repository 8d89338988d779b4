"""Runs IR on XLA, through JAX's public interface. Only this package imports JAX."""

from __future__ import annotations

import importlib.util

from headrace.errors import UnimplementedError


def require_jax(feature: str) -> None:
    if importlib.util.find_spec("jax") is None:
        raise UnimplementedError(f"{feature} needs JAX: pip install 'headrace[xla]'")
