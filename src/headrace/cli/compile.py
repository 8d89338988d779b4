"""`headrace compile`: writes a model as a C library or as StableHLO."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click

from headrace import dtypes, platforms
from headrace.aot.c_names import identifiers
from headrace.aot.folder import Written, write_library
from headrace.aot.lowering import Tensor, by_parts
from headrace.aot.stablehlo import write_stablehlo
from headrace.aot.systems import SYSTEMS
from headrace.backends.cpu.c_abi import cpu
from headrace.cli.options import PATH, comma_separated, json_option, loaded, model_to_compile
from headrace.cli.output import byte_size, say, say_json, say_table
from headrace.errors import InvalidArgumentError
from headrace.formats.saved_model.signature_def import SignatureDef
from headrace.invocation.signatures import chosen_signature, describe_info, shape_option
from headrace.invocation.source import Source
from headrace.runtime.feeds import describe, fits


@click.command("compile")
@model_to_compile
@click.option(
    "-o", "--output", "out", metavar="DIR", type=PATH, required=True, help="The folder to write."
)
@click.option(
    "--signature",
    "signatures",
    metavar="NAME",
    multiple=True,
    help="A signature or a traced function. Several share their variables.",
)
@click.option("--inputs", metavar="A,B", callback=comma_separated, help="Tensors to feed.")
@click.option("--outputs", metavar="A,B", callback=comma_separated, help="Outputs or tensors.")
@click.option(
    "--shape", "shapes", metavar="NAME=?,2", multiple=True, help="An input's shape; ? stays open."
)
@click.option("--name", metavar="NAME", default="model", help="Starts the files' and C's names.")
@click.option(
    "--target",
    type=click.Choice(["host", *cpu.NAMES]),
    default="host",
    help="By default, the highest level that this machine has.",
)
@click.option(
    "--system",
    type=click.Choice(list(SYSTEMS)),
    default=lambda: platforms.system.NAME,
    help="The operating system to compile for. By default, this one.",
)
@click.option("--emit", type=click.Choice(["c", "stablehlo"]), default="c", help="What to write.")
@json_option
def command(
    source: Source,
    out: Path,
    signatures: Sequence[str],
    inputs: Sequence[str] | None,
    outputs: Sequence[str] | None,
    shapes: Sequence[str],
    name: str,
    target: str,
    system: str,
    emit: str,
    as_json: bool,
) -> None:
    with loaded(source) as model:
        asked: Sequence[str | None] = signatures or [None]
        chosen = dict(chosen_signature(model, x, inputs or (), outputs, (), shapes) for x in asked)
        if emit == "c":
            chosen = {key: by_parts(signature) for key, signature in chosen.items()}
        for argument in shapes:
            chosen = _with_shape(chosen, argument)
        if emit == "stablehlo":
            files = write_stablehlo(model._session, chosen, out, name, source.files())
        else:
            written = write_library(
                model._session, chosen, out, name, target, source.files(), system
            )
    if emit == "c":
        _report(written, as_json)
    elif as_json:
        say_json({"files": list(map(str, files))})
    else:
        say_table(((path, byte_size(path.stat().st_size)) for path in files), indent="")


def _with_shape(signatures: dict[str, SignatureDef], argument: str) -> dict[str, SignatureDef]:
    """For every signature that has the input."""
    keys = list(dict.fromkeys(key for each in signatures.values() for key in each.inputs))
    key, asked = shape_option(argument, keys, "?,2")
    if key not in keys:
        raise InvalidArgumentError(f"there is no input {key!r}; the inputs are {keys}")

    def shaped(signature: SignatureDef) -> SignatureDef:
        if (info := signature.inputs.get(key)) is None:
            return signature
        shape = asked
        if info.shape is not None and len(info.shape) == len(shape):
            shape = tuple(fixed if n is None else n for n, fixed in zip(shape, info.shape))
        if not fits(shape, info.shape):
            problem = f"{describe_info(info)}, not {describe(info.dtype, asked)}"
            raise InvalidArgumentError(f"input {key!r} is {problem}")
        return replace(signature, inputs=signature.inputs | {key: replace(info, shape=shape)})

    return {name: shaped(signature) for name, signature in signatures.items()}


def _report(written: Written, as_json: bool) -> None:
    if as_json:
        signatures = {
            method.name: {
                "function": f"{method.prefix}_run",
                "inputs": _members(method.inputs),
                "outputs": _members(method.outputs),
                "programs": len(method.executables),
                "conditions": [*map(method.describe, method.conditions)],
            }
            for method in written.methods
        }
        files = list(map(str, written.files))
        report = {"target": written.target, "system": written.system, "files": files}
        say_json(report | {"signatures": signatures, "not_linked": written.not_linked})
        return
    say(f"Compiled for {SYSTEMS[written.system].title} on {written.target}:")
    say_table((path, byte_size(path.stat().st_size)) for path in written.files)
    if written.not_linked:
        say(f"There is no shared library: {written.not_linked}")
    for method in written.methods:
        say(f"{method.prefix}_run is signature {method.name!r}:")
        say_table(
            (f"{side}.{member}", describe(x.dtype, x.shape))
            for side, tensors in (("inputs", method.inputs), ("outputs", method.outputs))
            for member, x in zip(identifiers(x.name for x in tensors), tensors)
        )
        for condition in method.conditions:
            say(f"  It may refuse other sizes: {method.describe(condition)}")


def _members(tensors: Sequence[Tensor]) -> dict[str, dict[str, object]]:
    return {
        name: {"member": member, "dtype": dtypes.name(dtype), "shape": shape}
        for member, (name, dtype, shape) in zip(identifiers(x.name for x in tensors), tensors)
    }
