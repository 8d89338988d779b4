"""Finds a request that a model answers, for the line that the server prints."""

from __future__ import annotations

import contextlib
import itertools
import math
import struct
import zlib
from collections.abc import Iterator

import numpy as np

from headrace import dtypes
from headrace.backends.interface import Deadline
from headrace.dtypes import Array
from headrace.errors import MODEL_ERRORS
from headrace.formats.saved_model.header import TensorInfo
from headrace.model import DEFAULT_SIGNATURE
from headrace.serving import json_replies
from headrace.serving.servable import Endpoint, Servable
from headrace.serving.warm_up import recorded_jobs

_SECONDS = 5.0
_MAX_ELEMENTS = 1 << 22
_LENGTHS = 4, 64, 224  # an image must survive several halvings


def find_request(servable: Servable) -> bytes | None:
    """The body of a Predict request. Looking may change the model's state."""
    deadline = Deadline(_SECONDS)
    with contextlib.suppress(*MODEL_ERRORS):
        for endpoint, arrays in _candidates(servable):
            deadline.check()
            with contextlib.suppress(*MODEL_ERRORS):
                outputs = dict(zip(endpoint.outputs, endpoint.compute(arrays, deadline)))
                json_replies.predictions(outputs, by_row=False)
                return _body(endpoint, arrays)
    return None


def _body(endpoint: Endpoint, arrays: list[Array]) -> bytes:
    inputs = dict(zip(endpoint.inputs, map(json_replies.plain, endpoint.inputs, arrays)))
    is_default = endpoint.signature == DEFAULT_SIGNATURE
    named = {} if is_default else {"signature_name": endpoint.signature}
    return json_replies.dumps(named | {"inputs": inputs})


def _candidates(servable: Servable) -> Iterator[tuple[Endpoint, list[Array]]]:
    if servable.loading.warm_up_rounds:
        for job in itertools.islice(recorded_jobs(servable), 1):
            yield servable.endpoints[job.endpoint.signature], job.arrays
    for name in sorted(servable.endpoints, key=lambda name: name != DEFAULT_SIGNATURE):
        endpoint = servable.endpoints[name]
        infos = endpoint.inputs.values()
        # Digits are a word and a number, no bytes are a tf.Example, and image ops take a PNG.
        texts = [b"1", b"", _png()] if any(x.dtype.hasobject for x in infos) else [b""]
        ranks = [1, 0, 2] if any(x.shape is None for x in infos) else [1]
        for rank, length, text in itertools.product(ranks, _LENGTHS, texts):
            shapes = [_shape(info, rank, length) for info in infos]
            if endpoint.is_dense and sum(map(math.prod, shapes)) <= _MAX_ELEMENTS:
                values = (text if x.dtype.hasobject else x.dtype != dtypes.BOOL for x in infos)
                yield endpoint, [*map(np.full, shapes, values, (x.dtype for x in infos))]


def _shape(info: TensorInfo, rank: int, length: int) -> tuple[int, ...]:
    declared = (None,) * rank if info.shape is None else info.shape
    return tuple((length if axis else 1) if n is None else n for axis, n in enumerate(declared))


def _png(side: int = 64) -> bytes:
    """A black square."""
    header = struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(bytes(side * (1 + 3 * side))), b"IEND"
    framed = (struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
