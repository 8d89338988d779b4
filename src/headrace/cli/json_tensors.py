"""Tensors as JSON, in the forms of TensorFlow Serving's REST interface."""

from __future__ import annotations

import base64
import binascii
import json
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.errors import InvalidArgumentError

UNNAMED = ""
"""The key of a value that is meant for the only input."""

_PARTS = ({"indices", "values", "dense_shape"}, {"values", "row_splits"}, {"real", "imag"})


def parse(data: bytes) -> Any:
    """Raises ValueError. `json` itself knows byte order marks, UTF-16 and UTF-32."""
    try:
        return json.loads(data, object_pairs_hook=_object)
    except RecursionError:
        raise ValueError("it nests too deeply") from None


def _object(pairs: list[tuple[str, Any]]) -> Any:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice")
    if found.keys() == {"b64"} and isinstance(found["b64"], str):
        try:
            return base64.b64decode("".join(found["b64"].split()), validate=True)
        except binascii.Error as problem:
            raise ValueError(f"a b64 value is not Base64: {problem}") from None
    return found


def by_name(content: Any, inputs: Collection[str]) -> dict[str, Any]:
    """The value of each input, from a request in any of its forms."""
    if isinstance(content, dict) and not (content and content.keys() <= set(inputs) - {"inputs"}):
        body = {key: value for key, value in content.items() if key != "signature_name"}
        if body.keys() == {"instances"}:
            return _columns(body["instances"])
        if body.keys() == {"instances", "inputs"}:
            raise InvalidArgumentError('a request has "instances" or "inputs", but not both')
        content = body["inputs"] if body.keys() == {"inputs"} else body
    is_named = isinstance(content, dict) and (
        set(content) not in _PARTS or content.keys() <= set(inputs)
    )
    return dict(content) if is_named else {UNNAMED: content}


def _columns(rows: Any) -> dict[str, Any]:
    if not isinstance(rows, list) or not rows:
        raise InvalidArgumentError('"instances" must be a list of one or more instances')
    if not any(isinstance(row, dict) for row in rows):
        return {UNNAMED: rows}
    for number, row in enumerate(rows):
        if not isinstance(row, dict):
            raise InvalidArgumentError(f"instance {number} is no object, but others are")
        if row.keys() != rows[0].keys():
            keys = f"{sorted(row)}, but instance 0 has {sorted(rows[0])}"
            raise InvalidArgumentError(f"instance {number} has {keys}")
    return {key: [row[key] for row in rows] for key in rows[0]}


def encode(value: Any) -> Any:
    """What `json.dump` can write, and `parse` reads back."""
    if hasattr(value, "_asdict"):
        return {name: encode(part) for name, part in value._asdict().items()}
    if isinstance(value, tuple):
        return [encode(part) for part in value]
    if dtypes.is_complex(value.dtype):
        return {"real": value.real.tolist(), "imag": value.imag.tolist()}
    if value.dtype == dtypes.STRING:
        texts = np.empty(value.size, object)
        texts[:] = [_text(item) for item in value.flat]
        return texts.reshape(value.shape).tolist()
    return (value.astype(np.float32) if dtypes.is_half(value.dtype) else value).tolist()


def _text(item: bytes) -> str | dict[str, str]:
    try:
        return item.decode()
    except UnicodeDecodeError:
        return {"b64": base64.b64encode(item).decode()}
