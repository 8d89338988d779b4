"""Rewrite src/headrace/graph/op_table.txt from the registry of the installed TensorFlow.

Given a library's module, such as tensorflow_text, it writes the ops that importing it adds, to that
library's table in src/headrace/graph/library_ops/. Run it where the library is installed.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import json
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import op_def_pb2
from tensorflow.python.client import pywrap_tf_session

from headrace.graph import op_table
from headrace.graph.model import ARGUMENT

FIELD_BY_TYPE = {"string": "s", "int": "i", "float": "f", "bool": "b"}


def registered_ops() -> list[Any]:
    serialized = pywrap_tf_session.TF_GetBuffer(pywrap_tf_session.TF_GetAllOpList())
    ops = op_def_pb2.OpList.FromString(serialized).op
    return sorted((op for op in ops if op.name != ARGUMENT), key=lambda op: op.name)


def describe_arg(arg: Any) -> str:
    element = arg.type_attr or arg.type_list_attr or f"={tf.as_dtype(arg.type).name}"
    count = f"{arg.number_attr}*" if arg.number_attr else ""
    return f"{arg.name}:{'&' if arg.is_ref else ''}{count}{element}"


def describe_item(item_type: str, item: Any) -> Any:
    if item_type == "string":
        return item.decode()
    if item_type == "type":
        return tf.as_dtype(item).name
    if item_type == "shape":
        return None if item.unknown_rank else tf.TensorShape(item).as_list()
    if item_type == "tensor":
        return {"dtype": tf.as_dtype(item.dtype).name, "values": tf.make_ndarray(item).tolist()}
    return item


def describe_items(item_type: str, value: Any) -> list[Any]:
    items = getattr(value.list, FIELD_BY_TYPE.get(item_type, item_type))
    return [describe_item(item_type, item) for item in items]


def describe_attr(attr: Any) -> str | dict[str, Any]:
    item_type = attr.type.removeprefix("list(").removesuffix(")")
    facts = {"type": attr.type}
    if attr.HasField("default_value"):
        default = attr.default_value
        if item_type != attr.type:
            facts["default"] = describe_items(item_type, default)
        else:
            item = getattr(default, FIELD_BY_TYPE.get(item_type, item_type))
            facts["default"] = describe_item(item_type, item)
    if attr.HasField("allowed_values"):
        facts["allowed"] = "|".join(describe_items(item_type, attr.allowed_values))
    if attr.has_minimum:
        facts["min"] = attr.minimum
    return facts if len(facts) > 1 else attr.type


def describe_op(op: Any) -> str:
    row = {
        "in": " ".join(map(describe_arg, op.input_arg)),
        "out": " ".join(map(describe_arg, op.output_arg)),
        "attrs": {attr.name: describe_attr(attr) for attr in op.attr},
        "stateful": op.is_stateful,
        "removed": op.HasField("deprecation")
        and [op.deprecation.version, op.deprecation.explanation],
    }
    present = {key: value for key, value in row.items() if value}
    return f"{op.name} {json.dumps(present, separators=(',', ':'))}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", nargs="?", help="the module that registers the ops")
    library = parser.parse_args().library
    ops, path, source = registered_ops(), op_table.TABLE_PATH, f"TensorFlow {tf.__version__}"
    if library:
        built_in = {op.name for op in ops}
        importlib.import_module(library)
        ops = [op for op in registered_ops() if op.name not in built_in]
        path = op_table.LIBRARIES_PATH / f"{library}.txt"
        source = f"{library} {importlib.metadata.version(library)}"
    header = f"# Written by scripts/generate_op_table.py from {source}."
    path.write_text("\n".join([header, *map(describe_op, ops), ""]), "ascii")
    print(f"Wrote {len(ops)} ops to {path}")


if __name__ == "__main__":
    main()
