"""Tensors as JSON, in the forms of TensorFlow Serving's REST interface."""

from __future__ import annotations

import base64
import binascii
import json
import re
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np

from headrace import dtypes
from headrace.errors import InvalidArgumentError

UNNAMED = ""
"""The key of a value that is meant for the only input."""

_PARTS = ({"indices", "values", "dense_shape"}, {"values", "row_splits"}, {"real", "imag"})
# Numbers that Serving's parser takes, and Python's does not.
_SPELLINGS = {"Inf": "Infinity", "-Inf": "-Infinity", "-NaN": "NaN"}
_TEXT_OR_WORD = re.compile(r'"(?:[^"\\]|\\.)*+"?|-?[A-Za-z]+', re.DOTALL)


def parse(data: bytes | str) -> Any:
    """Raises ValueError. `json` itself knows byte order marks, UTF-16 and UTF-32."""
    try:
        try:
            return json.loads(data, object_pairs_hook=_object)
        except json.JSONDecodeError as problem:
            if not problem.doc.startswith(("Inf", "-Inf", "-NaN"), problem.pos):
                raise
            spelled = _TEXT_OR_WORD.sub(lambda x: _SPELLINGS.get(x[0], x[0]), problem.doc)
            return json.loads(spelled, object_pairs_hook=_object)
    except RecursionError:
        raise ValueError("it nests too deeply") from None


def _object(pairs: list[tuple[str, Any]]) -> Any:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice")
    if found.keys() == {"b64"} and isinstance(found["b64"], str):
        try:
            digits = "".join(found["b64"].split()).rstrip("=.")  # the padding is optional
            return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
        except binascii.Error as problem:
            raise ValueError(f"a b64 value is not Base64: {problem}") from None
    return found


def by_name(content: Any, inputs: Collection[str], *, is_loose: bool = False) -> dict[str, Any]:
    """The value of each input, from a request in any of its forms.

    With `is_loose`, a key that is none of `inputs` may name another tensor.
    """
    if isinstance(content, dict):
        form = _form_of(content, inputs, is_loose)
        if form == "instances":
            return _columns(content[form])
        if form == "examples":
            return {UNNAMED: _examples(content[form], content.get("context", {}))}
        if form == "inputs":
            content = content[form]
            # Beside all inputs, another key is no slip of the pen, and Serving passes over it.
            if isinstance(content, dict) and inputs and content.keys() > set(inputs):
                content = content if is_loose else {key: content[key] for key in inputs}
        elif "signature_name" not in inputs:
            content = {key: value for key, value in content.items() if key != "signature_name"}
    is_named = isinstance(content, dict) and (
        set(content) not in _PARTS or content.keys() <= set(inputs)
    )
    return dict(content) if is_named else {UNNAMED: content}


def _form_of(content: dict[str, Any], inputs: Collection[str], is_loose: bool) -> str | None:
    """The key that makes it one of Serving's requests, rather than values by name."""
    keys = content.keys() - {"signature_name"}
    forms = [key for key in ("instances", "inputs", "examples") if key in keys]
    if not forms or not (keys - {*forms}).isdisjoint(inputs):
        return None
    form = forms[0]
    if forms[:2] == ["instances", "inputs"] and "instances" not in inputs:
        raise InvalidArgumentError('a request has "instances" or "inputs", but not both')
    if form not in inputs:
        return form
    if form == "inputs":
        return None if len(keys) > 1 and (is_loose or len(inputs) > 1) else form
    has_objects = isinstance(content[form], list) and any(type(x) is dict for x in content[form])
    return form if has_objects else None


def _examples(rows: Any, context: Any) -> list[bytes]:
    """For the requests to classify and to regress. A row's feature beats the context's."""
    if not rows or not isinstance(rows, list) or {*map(type, [*rows, context])} != {dict}:
        raise InvalidArgumentError('"examples" must be one or more objects, and "context" one')
    from headrace.formats.records.example import serialize_example

    return [
        serialize_example({k: x if type(x) is list else [x] for k, x in (context | row).items()})
        for row in rows
    ]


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
        texts[:] = [text_of(item) for item in value.flat]
        return texts.reshape(value.shape).tolist()
    return (value.astype(np.float32) if dtypes.is_half(value.dtype) else value).tolist()


def encode_other(value: Any) -> Any:
    """For the `default` of `json.dump`: bytes, and what a table may hold, such as a date."""
    return text_of(value) if isinstance(value, bytes) else str(value)


def text_of(item: bytes) -> str | dict[str, str]:
    try:
        return item.decode()
    except UnicodeDecodeError:
        return {"b64": base64.b64encode(item).decode()}
