"""Writes a signature as a StableHLO module, with a description of how to call it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.backends.xla import require_jax
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError, UnimplementedError
from headrace.formats.filesystem.drafts import replacing_in
from headrace.formats.saved_model.signature_def import SignatureDef, TensorInfo
from headrace.graph.traversal import parse_port
from headrace.runtime.call import Call
from headrace.runtime.feeds import describe
from headrace.runtime.session import Session
from headrace.runtime.standalone import Standalone
from headrace.state.resources import Variable

VERSION = 1


def write_stablehlo(
    session: Session,
    signatures: Mapping[str, SignatureDef],
    folder: Path,
    name: str,
    inputs: Iterable[Path] = (),
) -> list[Path]:
    """The files appear in `folder` all at once, and replace none of `inputs`."""
    require_jax("--emit stablehlo")
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise InvalidArgumentError(f"the name must be a plain file name, not {name!r}")
    if len(signatures) > 1:
        raise InvalidArgumentError("a StableHLO module holds one signature")
    [(key, definition)] = signatures.items()
    try:
        module, description, state = _export(session, definition)
    except UnimplementedError as error:
        raise UnimplementedError(f"signature {key!r} cannot be StableHLO, as {error}") from None
    with replacing_in(folder, inputs) as draft:
        (draft / f"{name}.mlirbc").write_bytes(module)
        (draft / f"{name}.json").write_text(json.dumps(description, indent=2) + "\n")
        np.savez(draft / f"{name}.npz", *state)
        return sorted(folder / path.name for path in draft.iterdir())


def _export(session: Session, definition: SignatureDef) -> tuple[bytes, Any, list[Array]]:
    from headrace.backends.xla import embedding

    keys, (inputs, outputs) = list(definition.inputs), (definition.inputs, definition.outputs)
    if composite := [key for key, x in (*inputs.items(), *outputs.items()) if x.components]:
        raise UnimplementedError(f"{composite[0]!r} is not a dense tensor")
    examples = [_example(key, info) for key, info in inputs.items()]
    feeds, fetches = ([parse_port(x.name) for x in side.values()] for side in (inputs, outputs))
    if len(set(feeds)) < len(feeds):
        raise UnimplementedError("two of its inputs are one tensor")
    call = Call(session, feeds, fetches)
    standalone = Standalone(call, examples)
    for position, node in standalone.fixed_inputs.items():
        raise UnimplementedError(f"node {node!r} needs the value of input {keys[position]!r}")
    embedded, written = embedding.Embedded(standalone.program), standalone.written
    state = [variable.read() for variable in written]

    def main(*arrays: Any) -> list[Any]:
        given, carried = arrays[: len(keys)], dict(zip(written, arrays[len(keys) :]))
        arguments = [
            carried.get(x, x.read()) if isinstance(x, Variable) else x
            for x in standalone.arguments(given)
        ]
        results, states, verdict = embedded.trace(arguments)
        status = verdict.status if verdict else np.int32(0)
        return [*results, *states, status]

    module, results = embedding.stablehlo(main, [*examples, *state])
    failures = (check.attrs["failure"] for check in embedded.checks.all)
    description = {
        "version": VERSION,
        "inputs": _described(keys, examples),
        "outputs": _described(list(outputs), results),
        "state": _described([variable.name for variable in written], state),
        "errors": [
            {"error": failure.error.__name__, "message": str(failure.exception("?" * 64))}
            for failure in failures
        ],
    }
    return module, description, state


def _example(key: str, info: TensorInfo) -> Array:
    if info.dtype != dtypes.STRING and (info.shape is None or None in info.shape):
        problem = f"input {key!r} is {describe(info.dtype, info.shape)}"
        raise InvalidArgumentError(f"{problem}, but the module's sizes are fixed; use --shape")
    return np.broadcast_to(dtypes.zeros((), info.dtype), [n or 0 for n in info.shape or ()])


def _described(names: Sequence[str], arrays: Sequence[Any]) -> list[dict[str, Any]]:
    return [
        {"name": name, "dtype": dtypes.name(x.dtype), "shape": x.shape}
        for name, x in zip(names, arrays)
    ]
