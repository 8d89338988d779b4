"""Base64, with the alphabet that is safe in URLs."""

from __future__ import annotations

import string

import numpy as np

from headrace.errors import InvalidArgumentError
from headrace.ir.core import Value
from headrace.ir.routine import Span, Vector, routine, uint8
from headrace.ir.strings import span_since, text_of
from headrace.ops.builder import OpBuilder
from headrace.ops.registry import lowering
from headrace.ops.strings.operands import new_strings, parts

_ALPHABET = f"{string.ascii_uppercase}{string.ascii_lowercase}{string.digits}-_".encode()
_LETTERS: Span[uint8] = Span(np.frombuffer(_ALPHABET, np.uint8))
_VALUES: Span[int] = Span(np.array([_ALPHABET.find(byte) for byte in range(256)], np.int8))


@routine
def _encode(
    spans: Span[int], data: Span[uint8], pads: bool, out: Vector[int], text: Vector[uint8]
) -> None:
    for span in spans:
        start, pending, count = len(text), 0, 0
        for byte in text_of(span, data):
            pending, count = pending << 8 | byte, count + 8
            while count >= 6:
                count -= 6
                text.append(_LETTERS[pending >> count & 63])
        if count:
            text.append(_LETTERS[pending << 6 - count & 63])
        while pads and (len(text) - start) & 3 != 0:
            text.append(ord("="))
        out.append(span_since(start, text))


@lowering("EncodeBase64")
def encode_base64(b: OpBuilder, x: Value, *, pad: bool) -> Value:
    return new_strings(b, _encode, x.shape, *parts(b, x), b.const(pad))


@routine
def _decode(spans: Span[int], data: Span[uint8], out: Vector[int], text: Vector[uint8]) -> None:
    for i, span in enumerate(spans):
        letters, start = text_of(span, data), len(text)
        end = len(letters)
        if end > 0 and end & 3 == 0 and letters[end - 1] == ord("="):
            end -= 2 if letters[end - 2] == ord("=") else 1
        for at in range(0, end, 4):
            group = 0  # a wrong letter makes it negative
            for j in range(at, at + 4):
                group = group << 6 | (_VALUES[letters[j]] if j < end else 0)
            if group < 0 or end - at == 1:
                raise InvalidArgumentError(f"string {i} is not web-safe base64, from byte {at}")
            text.append(group >> 16)
            text.append(group >> 8)
            text.append(group)
        text.resize(start + end * 3 // 4)
        out.append(span_since(start, text))


@lowering("DecodeBase64")
def decode_base64(b: OpBuilder, x: Value) -> Value:
    return new_strings(b, _decode, x.shape, *parts(b, x))
