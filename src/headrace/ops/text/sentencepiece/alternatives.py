"""Random and second-best ways to cut normalised text, from the library of the `text` extra."""

from __future__ import annotations

import importlib
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace.dtypes import INT32, INT64, Array
from headrace.errors import InvalidArgumentError, OpInternalError, UnimplementedError
from headrace.formats import schema
from headrace.formats.messages import parse_binary
from headrace.formats.schema import Message
from headrace.ops.host_arrays import flatten_rows, splits_of, vector
from headrace.ops.text.sentencepiece.model import (
    BYTE,
    CONTROL,
    NORMAL,
    UNIGRAM,
    USER_DEFINED,
    Tables,
)

# A normalizer whose three options are off. They are on by default, so they have to be written.
_NO_NORMALIZING = bytes.fromhex("1a06 1800 2000 2800")
_PROCESSORS: weakref.WeakKeyDictionary[Tables, Any] = weakref.WeakKeyDictionary()


def _processor(model: Tables) -> Any:
    """It gets only the pieces, which have been checked, and so only cuts text."""
    try:
        library = importlib.import_module("sentencepiece")
    except ImportError:
        raise UnimplementedError(
            "sampling and n-best lists need sentencepiece; "
            "install it with: pip install 'headrace[text]'"
        ) from None
    if model not in _PROCESSORS:
        kinds, scores = np.where(model.kinds == BYTE, CONTROL, model.kinds), model.scores
        if model.algorithm == UNIGRAM:  # the library scores a user's piece unlike TensorFlow Text
            kinds, scores = np.where(kinds == USER_DEFINED, NORMAL, kinds), model.path_scores
        rows = zip(model.pieces, scores.tolist(), kinds.tolist())
        pieces = [{"text": text, "score": score, "kind": kind} for text, score, kind in rows]
        plain = schema.new("PieceModel", pieces=pieces, trainer={"algorithm": model.algorithm})
        serialized = plain.SerializeToString() + _NO_NORMALIZING
        _PROCESSORS[model] = library.SentencePieceProcessor(model_proto=serialized)
    return _PROCESSORS[model]


def _encodings(model: Tables, text: bytes, count: int, alpha: float | None) -> list[Message]:
    """The `count` best, or with an `alpha` one that is drawn from those."""
    try:
        processor, form = _processor(model), {"return_type": "serialized_proto"}
        if alpha is None:
            found = processor.NBestEncode(text, nbest_size=count, **form)
            return [*parse_binary("Encodings", found, "a result").encodings]
        samples = count not in (0, 1)
        found = processor.Encode(
            text, enable_sampling=samples, nbest_size=count, alpha=alpha, **form
        )
        return [parse_binary("Encoding", found, "a result")]
    except (RuntimeError, ValueError) as error:
        raise OpInternalError(f"sentencepiece fails: {error}") from None


def _pieces(model: Tables, encoding: Message) -> Iterator[tuple[int, int]]:
    """Ids and lengths. The library joins unknown characters, which byte fallback must not see."""
    for piece in encoding.pieces:
        if piece.id != model.unknown_id:
            yield piece.id, len(piece.text)
        else:
            characters = piece.text.decode(errors="surrogateescape")
            yield from ((piece.id, len(c.encode(errors="surrogateescape"))) for c in characters)


def _for_each(option: Array, name: str, count: int) -> list[Any]:
    if option.ndim > 1 or (option.ndim == 1 and len(option) < count):
        raise InvalidArgumentError(f"{name} must be a scalar, or have a value for each string")
    return [*option.tolist()] if option.ndim else [option.item()] * count


def segmented(model: Tables, texts: Array, count: Array, alpha: Array | None) -> list[Array]:
    """As in `segmenting`, and then the string that each row is of."""
    counts = _for_each(count, "nbest_size", len(texts))
    alphas = [None] * len(texts) if alpha is None else _for_each(alpha, "alpha", len(texts))
    found = [_encodings(model, *each) for each in zip(texts, counts, alphas)]
    rows = [[*_pieces(model, encoding)] for encodings in found for encoding in encodings]
    ids, lengths = flatten_rows([[piece for piece, _ in row] for row in rows], INT32)
    ends, _ = flatten_rows([np.cumsum([length for _, length in row]) for row in rows], INT32)
    sources = vector((i for i, encodings in enumerate(found) for _ in encodings), INT64)
    return [ids, ends, splits_of(lengths), sources]
