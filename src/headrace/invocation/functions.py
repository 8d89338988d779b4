"""Lets a command use a TF2 model's traced function as if it were a signature."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from headrace.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from headrace.formats.saved_model.header import SignatureDef
from headrace.formats.saved_model.traces import CALL, SavedFunction, SavedFunctions, Trace
from headrace.invocation.input_files import Document
from headrace.model import Model
from headrace.runtime.feeds import fits
from headrace.signature import ports_of
from headrace.traced import matching
from headrace.traced.describing import list_traces

Shapes = Mapping[str, tuple[int | None, ...]]
"""By input. The empty name stands for the only one."""


def default_function(functions: SavedFunctions) -> str | None:
    """What stands in for the signature of a model that has none."""
    usable = [path for path, each in functions.listed.items() if each.traces]
    return functions.find(CALL) or (usable[0] if len(usable) == 1 else None)


def function_signature(
    model: Model, name: str, documents: Sequence[Document], shapes: Shapes
) -> SignatureDef | None:
    """None if there is no such function. `name` may end in the number of a trace, as in "f:2"."""
    functions = model._source.functions
    path, _, number = name.rpartition(":")
    if functions.find(name) or not number.isdecimal():
        path, number = name, ""
    if (found := functions.find(path)) is None:
        return None
    function = functions.listed[found]
    if function.problem:
        raise FailedPreconditionError(f"function {path!r} cannot be called: {function.problem}")
    if number and not 1 <= int(number) <= len(function.traces):
        raise NotFoundError(f"function {path!r} has no trace {number}:{list_traces(function)}")
    traces = [function.traces[int(number) - 1]] if number else function.traces
    trace = _chosen(path, function, traces, documents, shapes)
    model._source.connect(trace)
    return matching.signature_of(function, trace)


def connect_function(model: Model, definition: SignatureDef) -> None:
    """For a signature that `function_signature` may have given in another process."""
    nodes = {port.node for port in ports_of(*definition.inputs.values())}
    for function in model._source.functions.listed.values():
        for trace in function.traces:
            if nodes & {port.node for port in ports_of(*trace.signature.inputs.values())}:
                model._source.connect(trace)


def _chosen(
    path: str,
    function: SavedFunction,
    traces: Sequence[Trace],
    documents: Sequence[Document],
    shapes: Shapes,
) -> Trace:
    given: dict[Trace, dict[str, Any]] = {}
    for trace in traces:
        named = (each.named(trace.signature.inputs) for each in documents)
        given[trace] = {key: value for each in named for key, value in each.items()}
    usual = matching.usual_traces(function, given)
    if not usual:
        how = f"Choose one by its number, as in --signature {path}:1"
        problem = f"function {path!r} has no one trace for these arguments. {how}"
        raise InvalidArgumentError(f"{problem}:{list_traces(function)}")
    if len(usual) == 1:  # its own checks say best what is wrong with the inputs
        return usual[0]
    fitting = {trace: given[trace] for trace in usual if _has_shapes(trace, shapes)}
    if (chosen := matching.choose_by_inputs(fitting)) is None:
        problem = f"function {path!r} has no trace for these inputs. It was traced for"
        raise InvalidArgumentError(f"{problem}:{list_traces(function)}")
    return chosen


def _has_shapes(trace: Trace, shapes: Shapes) -> bool:
    infos = trace.signature.inputs
    asked = ((infos.get(key or next(iter(infos), "")), shape) for key, shape in shapes.items())
    return all(info is None or fits(shape, info.shape) for info, shape in asked)
