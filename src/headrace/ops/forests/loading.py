"""Handles of forests, and the ops that fill them from files."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.dtypes import Array
from headrace.errors import Error, InvalidArgumentError, NotFoundError
from headrace.formats.filesystem.files import translate_os_errors
from headrace.formats.filesystem.snapshot import digest_of_content
from headrace.formats.forests.forest import FILE_NAME
from headrace.ops.builder import OpBuilder
from headrace.ops.context import Context
from headrace.ops.forests import layout
from headrace.ops.forests.layout import Parts
from headrace.ops.parsing.files import content_of
from headrace.ops.registry import host_kernel, lowering
from headrace.state.resources import KnownResource, Variable


@dataclass(frozen=True)
class ForestHandle(KnownResource):
    """Its state is in nameless variables, so the runtime guards, caches and ships it as those."""

    parts: Parts[Variable]


def forest_of(handle: Any) -> ForestHandle:
    if not isinstance(handle, ForestHandle):
        raise InvalidArgumentError("its input is not a forest")
    return handle


def forest_named(context: Context, name: str, container: str | None = None) -> ForestHandle:
    """Those that go by a `model_identifier` have no container."""
    parts = zip(Parts._fields, layout.DTYPES)
    variables = (context.host.variable(("forest", container, name, x), "", y) for x, y in parts)
    return ForestHandle(Parts(*variables))


@lowering("SimpleMLCreateModelResource", harmless=True)
def create(b: OpBuilder, *, container: str, shared_name: str) -> ForestHandle:
    return forest_named(b.context, shared_name or b.context.node.name, container)


def _check_output_types(*, output_types: list[str]) -> None:
    if unknown := set(output_types) - {"LEAVES"}:
        raise InvalidArgumentError(f"the output type {min(unknown)!r} is not 'LEAVES'")


@host_kernel("SimpleMLLoadModelFromPathWithHandle", validate=_check_output_types)
def load(context: Context, handle: ForestHandle, path: Array, *, file_prefix: bytes) -> None:
    variables = forest_of(handle).parts
    if path.size != 1:
        raise InvalidArgumentError(f"it takes one path, not {path.size}")
    start = os.path.join(path.item(), b"") + file_prefix  # noqa: PTH118 - it may be a URI
    files = _files(context, start)

    def build() -> Array:
        from headrace.formats.forests.reader import read_forest  # a warm start does without
        from headrace.ops.forests.building import laid_out

        try:
            return layout.packed(laid_out(read_forest(files)))
        except Error as error:
            raise type(error)(
                f"cannot load the forest at {os.fsdecode(start)!r}: {error}"
            ) from None

    key = "forest", *sorted((name, digest_of_content(x)) for name, x in files.items())
    parts = layout.unpacked(context.host.cached(key, build))
    with variables.values.lock:
        for variable, part in zip(variables, parts):
            variable.restore(part)


@host_kernel("SimpleMLLoadModelFromPath")
def load_by_name(context: Context, path: Array, *, model_identifier: str) -> None:
    forest = forest_named(context, model_identifier)
    if forest.parts.values.content is None:
        load(context, forest, path, file_prefix=b"")


def _files(context: Context, start: bytes) -> dict[str, memoryview]:
    """Those whose paths have this start, by the rest of their names."""
    folder, prefix = os.path.split(start)
    if not (listed := context.readable(folder)).is_dir():
        raise NotFoundError(f"there is no folder {str(listed)!r}")
    with translate_os_errors(listed):
        names = [os.fsencode(each.name) for each in listed.iterdir()]
    ends = (name.removeprefix(prefix) for name in names if name.startswith(prefix))
    return {
        os.fsdecode(end): content_of(context, np.array(start + end, object))
        for end in ends
        if FILE_NAME.fullmatch(os.fsdecode(end))
    }
