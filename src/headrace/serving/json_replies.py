"""The bodies of REST replies."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import orjson

from headrace import dtypes
from headrace.dtypes import Array
from headrace.errors import InvalidArgumentError
from headrace.invocation.json_tensors import text_of

_NUMPY = orjson.OPT_SERIALIZE_NUMPY


def predictions(outputs: Mapping[str, Array], by_row: bool) -> bytes:
    if by_row:
        rows = None
        for name, x in outputs.items():
            if not x.ndim:
                raise InvalidArgumentError(f"Tensor name: {name} has no shape information")
            if rows not in (None, len(x)):
                sizes = f"{len(x)} expecting: {rows}"
                raise InvalidArgumentError(
                    f"Tensor name: {name} has inconsistent batch size: {sizes}"
                )
            rows = len(x)
    values = [*map(plain, outputs, outputs.values())]
    if len(values) == 1:
        content = values[0]
    elif by_row:
        content = [dict(zip(outputs, row)) for row in zip(*values)]
    else:
        content = dict(zip(outputs, values))
    return dumps({"predictions" if by_row else "outputs": content})


def classifications(classes: Array, scores: Array) -> bytes:
    rows = zip(plain("classes", classes), scores)
    return dumps({"results": [[*zip(labels, row)] for labels, row in rows]})


def regressions(values: Array) -> bytes:
    return dumps({"results": plain("outputs", values)})


def report(content: object, indent: int = 1) -> bytes:
    """Laid out as TensorFlow Serving does, since scripts grep it."""
    return json.dumps(content, indent=indent).encode() + b"\n"


def plain(name: str, x: Array) -> Any:
    """In a form that orjson writes."""
    kind = x.dtype.kind
    if kind == "O":
        texts = np.empty(x.size, object)
        texts[:] = [*map(_base64 if name.endswith("_bytes") else text_of, x.flat)]
        return texts.reshape(x.shape).tolist()
    if kind == "c":
        raise InvalidArgumentError(f"Failed to write JSON value for tensor type: {x.dtype}")
    if dtypes.is_half(x.dtype):
        x = x.astype(np.float32)
    if not x.size:
        return x.tolist()
    return np.ascontiguousarray(x) if x.ndim else x[()]


def _base64(item: bytes) -> dict[str, str]:
    return {"b64": base64.b64encode(item).decode()}


def dumps(content: object) -> bytes:
    text = orjson.dumps(content, option=_NUMPY)
    return orjson.dumps(content, default=_spelled_out) if b"null" in text else text


def _spelled_out(x: Any) -> orjson.Fragment:
    """orjson writes null for NaN and the infinities."""
    pieces = orjson.dumps(x, option=_NUMPY).split(b"null")
    odd = np.ravel(x)[~np.isfinite(x).ravel()].tolist()
    words = [json.dumps(value).encode() for value in odd]
    return orjson.Fragment(b"".join(chain(*zip(pieces, [*words, b""]))))
