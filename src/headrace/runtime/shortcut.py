"""The few microseconds between Python and a model that is one program, called as it was before."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy import ndarray

from headrace.dtypes import Array
from headrace.runtime.call import Call
from headrace.runtime.session import CallState

Shortcut = Callable[[Mapping[str, Any]], dict[str, Any] | None]
"""Takes and gives arrays by name. Gives None, with nothing done, for any other call."""


def no_shortcut(inputs: Mapping[str, Any]) -> None:
    return None


def shortcut(call: Call, inputs: Mapping[str, Array], output_names: Sequence[str]) -> Shortcut:
    """For inputs of these dtypes and shapes, which `call` has just taken in this order."""
    stage, function, store = call.plan.first, call.plan.record, call.session.store
    if not stage or not stage.variants or call.session.settings.timeout:
        return no_shortcut
    if any(x.dtype.hasobject for x in inputs.values()):  # their elements need looking at
        return no_shortcut
    key_of = dict(zip(function.arguments, call.in_own_order(list(inputs))))
    chosen = stage.variants.chosen_for({port: inputs[key] for port, key in key_of.items()})
    if not chosen or not (direct := chosen[0].direct()) or len(key_of) != len(inputs):
        return no_shortcut
    launch, (taken, given, weights, epoch) = chosen[1], direct
    if given != list(function.results):
        return no_shortcut
    expected = [(key, x.dtype, x.shape) for key, x in inputs.items()]
    keys, count, cancellation = (
        [key_of[port] for port in taken],
        len(inputs),
        CallState.cancellation,
    )

    def run(inputs: Mapping[str, Any]) -> dict[str, Any] | None:
        if len(inputs) != count or store.epoch != epoch:
            return None
        for key, dtype, shape in expected:
            x = inputs.get(key)
            if type(x) is not ndarray or x.dtype is not dtype or x.shape != shape:
                return None
        results = launch(weights, map(inputs.__getitem__, keys), cancellation)
        if len(results) == 1:
            return {output_names[0]: results[0]}
        return dict(zip(output_names, results))

    return run
