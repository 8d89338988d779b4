"""The bodies of REST requests, as arrays.

Numbers go from simdjson's tape straight into an array. What simdjson refuses (NaN, text that is not
UTF-8) and whatever is wrong goes through Python's objects, which is also where errors are worded.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
import simdjson

from headrace import dtypes
from headrace.dtypes import Array, DType
from headrace.errors import InvalidArgumentError, UnimplementedError
from headrace.formats.records.example import serialize_example
from headrace.formats.tensor_proto import MAX_RANK
from headrace.invocation import json_tensors
from headrace.model import DEFAULT_SIGNATURE
from headrace.serving.inference import predict_endpoint
from headrace.serving.servable import Endpoint, Servable
from headrace.serving.status import quoted

_LISTS, _OBJECTS = (list, simdjson.Array), (dict, simdjson.Object)
_BUFFERS: dict[str, tuple[Literal["d", "i", "u"], DType]] = {
    "f": ("d", dtypes.FLOAT64),
    "i": ("i", dtypes.INT64),
    "u": ("u", dtypes.UINT64),
}
_ELEMENTS: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "O": {str, bytes}}
_TYPE_NAMES = {bool: "Bool", dict: "Object", list: "Array", type(None): "Null"}


class Predict(NamedTuple):
    endpoint: Endpoint
    arrays: list[Array]
    by_row: bool


class Examples(NamedTuple):
    signature: str
    examples: list[bytes]
    context: bytes


def read_predict(servable: Servable, body: bytes) -> Predict:
    try:
        request = _predict(servable, simdjson.Parser().parse(body), _from_tape)
        # Each tensor has the right number of lists and of values at each level. So if there are no
        # other lists, none hides where a value should be.
        if body.count(b"[") <= sum([_list_count(x.shape) for x in request.arrays]):
            return request
    except (ValueError, TypeError, RuntimeError, InvalidArgumentError):
        pass
    return _predict(servable, _parse(body), _from_objects)


def read_examples(body: bytes) -> Examples:
    document = _parse(body)
    signature, rows = _signature_name(document, _keys(document)), document.get("examples")
    if not isinstance(rows, list) or not rows:
        raise InvalidArgumentError("Expecting 'examples' to be a list/array that is not empty")
    context = _example(document["context"]) if "context" in document else b""
    return Examples(signature, [*map(_example, rows)], context)


def _example(features: Any) -> bytes:
    if not isinstance(features, dict):
        raise InvalidArgumentError(f"Example must be JSON object but got {_shown(features)}")
    return serialize_example({k: x if type(x) is list else [x] for k, x in features.items()})


def _parse(body: bytes) -> Any:
    if not body:
        raise InvalidArgumentError("JSON Parse error: The document is empty")
    try:
        try:
            return json_tensors.parse(body.decode("utf-8-sig", "surrogateescape"))
        except json.JSONDecodeError as problem:
            if problem.msg != "Extra data":  # TensorFlow Serving stops at the end of the value
                raise
            return json_tensors.parse(problem.doc[: problem.pos])
    except ValueError as problem:
        raise InvalidArgumentError(f"JSON Parse error: {quoted(problem)}") from None


def _keys(document: Any) -> set[str]:
    """simdjson is slow to find that a key is missing, which is a C++ exception."""
    if type(document) not in _OBJECTS:
        raise InvalidArgumentError(f"JSON Value: {_shown(document)} Is not object")
    return set(document)


def _signature_name(document: Any, keys: set[str]) -> str:
    name = document["signature_name"] if "signature_name" in keys else ""
    if type(name) is not str:
        raise InvalidArgumentError("'signature_name' key must be a string value.")
    return name or DEFAULT_SIGNATURE


def _predict(servable: Servable, document: Any, convert: Callable[[Any, DType], Array]) -> Predict:
    signature = _signature_name(document, keys := _keys(document))
    if signature not in servable.endpoints:
        problem = f'Serving signature name: "{quoted(signature)}" not found in signature def'
        raise InvalidArgumentError(problem)
    endpoint = predict_endpoint(servable, signature)
    by_row = "instances" in keys
    if by_row == ("inputs" in keys):
        problem = "Expecting only one of 'inputs' or 'instances' keys to exist"
        raise InvalidArgumentError(problem if by_row else "Missing 'inputs' or 'instances' key")
    if by_row:
        values = _columns(document["instances"], endpoint)
    else:
        values = _named(document["inputs"], endpoint)
    arrays = []
    for key, info in endpoint.inputs.items():
        if key in values:
            try:
                arrays.append(convert(values[key], info.dtype))
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"Failed to process input {key}: {error}") from None
        elif key in endpoint.defaults:
            arrays.append(endpoint.defaults[key])
        else:
            raise InvalidArgumentError(f"Missing named input: {key}")
    return Predict(endpoint, arrays, by_row)


def _named(value: Any, endpoint: Endpoint) -> Any:
    return value if type(value) in _OBJECTS else {_only_input(endpoint, "inputs"): value}


def _columns(rows: Any, endpoint: Endpoint) -> dict[str, Any]:
    if type(rows) not in _LISTS or not len(rows):
        raise InvalidArgumentError("Expecting 'instances' to be a list/array that is not empty")
    if type(rows[0]) not in _OBJECTS:
        return {_only_input(endpoint, "instances"): rows}
    rows = list(rows)
    if unknown := (names := set(rows[0])) - endpoint.inputs.keys():
        raise InvalidArgumentError(
            f"JSON object: does not have named input: {quoted(min(unknown))}"
        )
    for number, row in enumerate(rows):
        if type(row) not in _OBJECTS or set(row) != names:
            problem = f"Failed to process element: {number} of 'instances' list"
            raise InvalidArgumentError(f"{problem}. Its keys must be equal to: {','.join(names)}")
    return {key: [row[key] for row in rows] for key in names}


def _only_input(endpoint: Endpoint, key: str) -> str:
    if len(endpoint.inputs) != 1:
        expected = f"expecting objects with the inputs {','.join(endpoint.inputs)}"
        raise InvalidArgumentError(f"{key} is a plain value/list, but {expected}")
    [name] = endpoint.inputs
    return name


def _from_tape(value: Any, dtype: DType) -> Array:
    is_column = type(value) is list
    if dtype.kind not in _BUFFERS or type(value[0] if is_column else value) is not simdjson.Array:
        return _from_objects([*map(_objects, value)] if is_column else _objects(value), dtype)
    shape = _shape_of(value)
    if math.prod(shape[:-1]) != 1:  # a single row gave its own shape
        _innermost_lists(value, shape)
    code, wide = _BUFFERS[dtype.kind]
    if is_column:
        buffer = b"".join([row.as_buffer(of_type=code) for row in value])
    else:
        buffer = value.as_buffer(of_type=code)
    return _narrowed(np.frombuffer(buffer, wide).reshape(shape), dtype)


def _objects(value: Any) -> Any:
    if type(value) is simdjson.Array:
        return value.as_list()
    return value.as_dict() if type(value) is simdjson.Object else value


def _from_objects(value: Any, dtype: DType) -> Array:
    if dtypes.is_complex(dtype):
        raise UnimplementedError(f"Conversion of JSON to type: {dtypes.name(dtype)}")
    shape = _shape_of(value)
    items = [*chain.from_iterable(_innermost_lists(value, shape))] if shape else [value]
    allowed = _ELEMENTS.get(dtype.kind, {int, float})
    if not allowed.issuperset(map(type, items)):
        odd = next(x for x in items if type(x) not in allowed)
        kind = _TYPE_NAMES.get(type(odd), "String" if isinstance(odd, str | bytes) else "Number")
        problem = f"Type: {kind} is not of expected type: {dtypes.name(dtype)}"
        raise InvalidArgumentError(f"JSON Value: {_shown(odd)} {problem}")
    try:
        if dtype.hasobject:
            items = [x.encode(errors="surrogateescape") if type(x) is str else x for x in items]
        wide = _BUFFERS[dtype.kind][1] if dtype.kind in _BUFFERS else dtype
        return _narrowed(np.array(items, wide).reshape(shape), dtype)
    except (OverflowError, UnicodeError):
        raise InvalidArgumentError(f"A value does not fit type: {dtypes.name(dtype)}") from None


def _shape_of(value: Any) -> tuple[int, ...]:
    """By the first list at each level."""
    shape: list[int] = []
    while type(value) in _LISTS:
        if len(shape) == MAX_RANK:
            raise InvalidArgumentError(f"Lists nest more than {MAX_RANK} deep")
        shape.append(size := len(value))
        value = value[0] if size else None
    return tuple(shape)


def _innermost_lists(value: Any, shape: tuple[int, ...]) -> Sequence[Any]:
    lists = [value]
    for level in range(1, len(shape)):
        lists = [*chain.from_iterable(lists)]
        if {*map(type, lists)} != {type(lists[0])} or {*map(len, lists)} != {shape[level]}:
            raise InvalidArgumentError(f"Expected lists of size {shape[level]} at level {level}")
    return lists


def _list_count(shape: tuple[int, ...]) -> int:
    count = 0
    for size in reversed(shape):
        count = 1 + size * count
    return count


def _narrowed(wide: Array, dtype: DType) -> Array:
    array = wide.astype(dtype)
    if dtype.kind in "iu" and dtype.itemsize < 8 and (array != wide).any():
        raise InvalidArgumentError(f"A value does not fit type: {dtypes.name(dtype)}")
    return array


def _shown(value: Any) -> str:
    if type(value) in (*_LISTS, *_OBJECTS):
        return "[...]" if type(value) in _LISTS else "{...}"
    return quoted(repr(value[:200]) if isinstance(value, str | bytes) else json.dumps(value))
