"""The definitions of TensorFlow's ops, from a table that scripts/generate_op_table.py writes.

A library that adds ops to TensorFlow has a table of its own, in `library_ops/`.

A line of a table is an op's name, a space and a JSON object. In it, an input or output is
`name:type`, where the type is an attr's name or `=` and a dtype, led by `N*` if attr `N` counts a
list and by `&` for a reference.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.graph.opdef import ArgDef, AttrDef, Deprecation, OpDef

TABLE_PATH = Path(__file__).with_suffix(".txt")
LIBRARIES_PATH = Path(__file__).with_name("library_ops")

OWN_OPS: dict[str, dict[str, Any]] = {
    "_WithRepeats": {
        "in": "x:T",
        "out": "y:T idx:out_idx",
        "attrs": {"T": "type", "out_idx": {"type": "type", "allowed": "int32|int64"}},
    },
    "_StoredVariants": {"in": "", "out": "output:=variant", "attrs": {"serialized": "string"}},
    "_LivePython": {
        "in": "input:Tin",
        "out": "output:Tout",
        "attrs": {
            "op": {"type": "string", "allowed": "PyFunc|PyFuncStateless|EagerPyFunc"},
            "token": "string",
            "Tin": {"type": "list(type)", "min": 0},
            "Tout": {"type": "list(type)", "min": 0},
        },
        "stateful": True,
    },
    "_EmbeddingBags": {
        "in": "table:=float32 indices:=int64 ids:T shape:=int64 default:T",
        "out": "output:=float32",
        "attrs": {
            "T": {"type": "type", "allowed": "int32|int64"},
            "combiner": {"type": "string", "allowed": "Sum|Mean|SqrtN"},
            "prunes": "bool",
            "zeroes_empty": {"type": "bool", "default": False},
            "nodes": {"type": "list(string)", "min": 2},
            "ops": {"type": "list(string)", "min": 2},
        },
    },
}
"""What headrace's own passes make. TensorFlow has none of them."""


def find(op: str) -> OpDef | None:
    return _parse_op(op) if op in _rows() or op in OWN_OPS else None


def names() -> Collection[str]:
    return _rows().keys()


@cache
def libraries() -> Mapping[str, Mapping[str, str]]:
    """The rows of each library, by the name of its Python module."""
    return {path.stem: _read(path) for path in sorted(LIBRARIES_PATH.glob("*.txt"))}


def _read(path: Path) -> dict[str, str]:
    lines = path.read_text("ascii").splitlines()
    return dict(line.split(" ", 1) for line in lines if line[0] != "#")


@cache
def _rows() -> dict[str, str]:
    added = {op: row for rows in libraries().values() for op, row in rows.items()}
    return added | _read(TABLE_PATH)


@cache
def _parse_op(op: str) -> OpDef:
    row = OWN_OPS.get(op) or json.loads(_rows()[op])
    attrs = {name: _parse_attr(name, facts) for name, facts in row.get("attrs", {}).items()}
    return OpDef(
        name=op,
        inputs=tuple(_parse_arg(text, attrs) for text in row.get("in", "").split()),
        outputs=tuple(_parse_arg(text, attrs) for text in row.get("out", "").split()),
        attrs=attrs,
        stateful=row.get("stateful", False),
        deprecation=Deprecation(*row["removed"]) if "removed" in row else None,
    )


def _parse_arg(text: str, attrs: Mapping[str, AttrDef]) -> ArgDef:
    name, spec = text.split(":")
    is_ref = spec.startswith("&")
    number_attr, _, element = spec.removeprefix("&").rpartition("*")
    if element.startswith("="):
        return ArgDef(name, type_name=element[1:], number_attr=number_attr, is_ref=is_ref)
    if attrs[element].type == "list(type)":
        return ArgDef(name, type_list_attr=element, is_ref=is_ref)
    return ArgDef(name, type_attr=element, number_attr=number_attr, is_ref=is_ref)


def _parse_attr(name: str, facts: str | dict[str, Any]) -> AttrDef:
    if isinstance(facts, str):
        return AttrDef(name, facts)
    required = "default" not in facts
    return AttrDef(
        name,
        facts["type"],
        required=required,
        default=None if required else _parse_value(facts["type"], facts["default"]),
        allowed=tuple(facts["allowed"].split("|")) if "allowed" in facts else None,
        minimum=facts.get("min"),
    )


def _parse_value(attr_type: str, value: Any) -> Any:
    if attr_type.startswith("list("):
        return [_parse_value(attr_type[len("list(") : -1], item) for item in value]
    if attr_type == "type":
        return dtypes.from_name(value)
    if attr_type == "shape":
        return None if value is None else tuple(value)
    if attr_type == "tensor":
        array = np.array(value["values"], dtypes.from_name(value["dtype"]))
        array.flags.writeable = False
        return array
    return value
