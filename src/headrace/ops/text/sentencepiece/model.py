"""A SentencePiece model, checked and turned into the tables that the routines take."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from headrace.dtypes import Array
from headrace.errors import DataLossError, InvalidArgumentError, OpInternalError
from headrace.formats import schema
from headrace.formats.messages import parse_binary
from headrace.formats.schema import Message
from headrace.ops.builder import OpBuilder
from headrace.ops.host_arrays import vector
from headrace.ops.registry import lowering
from headrace.ops.text.sentencepiece import trie
from headrace.state.resources import KnownResource

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
UNIGRAM, PAIRS, WORDS, CHARACTERS = range(1, 5)
_UNKNOWN_PENALTY = 10


def _parse(serialized: bytes) -> Message:
    """What comes later in a message replaces what came before, so the defaults go first."""
    spaces = {"adds_space": True, "trims_spaces": True, "escapes_spaces": True}
    trainer = {"algorithm": UNIGRAM, "unknown_surface": " \N{DOUBLE QUESTION MARK} ".encode()}
    defaults = schema.new("PieceModel", trainer=trainer, normalizer=spaces, denormalizer=spaces)
    try:
        return parse_binary("PieceModel", defaults.SerializeToString() + serialized, "the model")
    except DataLossError as error:
        raise OpInternalError(str(error)) from None


class Tables:
    def __init__(self, serialized: bytes) -> None:
        self.message = message = _parse(serialized)
        self.trainer = message.trainer
        self.algorithm = self.trainer.algorithm if 1 <= self.trainer.algorithm <= 4 else UNIGRAM
        self.pieces = vector(piece.text for piece in message.pieces)
        kinds = [piece.kind if NORMAL <= piece.kind <= BYTE else NORMAL for piece in message.pieces]
        self.kinds = np.array(kinds, np.uint8)
        self.scores = np.array([piece.score for piece in message.pieces], np.float32)
        self._ordinary = self._ids_of(NORMAL, USER_DEFINED, UNUSED)
        self._reserved = self._ids_of(UNKNOWN, CONTROL, BYTE)
        if kinds.count(UNKNOWN) != 1:
            raise OpInternalError(f"the model has {kinds.count(UNKNOWN)} unknown pieces, not one")
        self.unknown_id = kinds.index(UNKNOWN)
        given = self._ids_of(BYTE)
        wanted = [b"<0x%02X>" % byte for byte in range(256 * self.trainer.byte_fallback)]
        if given.keys() != set(wanted):
            raise OpInternalError("the model must have a piece for each byte, or no byte fallback")
        self.byte_ids = np.array([given[piece] for piece in wanted], np.int32)
        """Empty if unknown characters stay unknown."""

    def _ids_of(self, *kinds: int) -> dict[bytes, int]:
        ids = np.flatnonzero(np.isin(self.kinds, kinds))
        found = dict(zip(self.pieces[ids], ids.tolist()))
        if len(found) < len(ids) or b"" in found:
            raise OpInternalError("the model has a piece twice, or an empty one")
        return found

    def id_of(self, piece: bytes) -> int:
        return self._reserved.get(piece, self._ordinary.get(piece, self.unknown_id))

    @functools.cached_property
    def ordinary_trie(self) -> Array:
        return trie.build(self._ordinary)

    @functools.cached_property
    def reserved_trie(self) -> Array:
        return trie.build(self._reserved)

    @functools.cached_property
    def user_trie(self) -> Array:
        return trie.build(self._ids_of(USER_DEFINED))

    @functools.cached_property
    def path_scores(self) -> Array:
        """For the unigram model. The user's pieces beat any others that spell the same."""
        limits, normal = np.finfo(np.float32), self.scores[self.kinds == NORMAL]
        scores, is_users = self.scores.astype(np.float64), self.kinds == USER_DEFINED
        lengths = np.array([*map(len, self.pieces[is_users])], np.float32)
        with np.errstate(all="ignore"):
            scores[is_users] = (lengths * normal.max(initial=limits.tiny)).astype(np.float64) - 0.1
            scores[self.unknown_id] = normal.min(initial=limits.max) - _UNKNOWN_PENALTY
        return scores

    @functools.cached_property
    def ranks(self) -> Array:
        """For byte pairs: the lowest is merged first."""
        return np.unique(-self.scores, return_inverse=True)[1].astype(np.int32)


@dataclass(frozen=True)
class Model(KnownResource):
    """It never changes, so it is its own content and nothing has to be shared or restored."""

    serialized: bytes = field(repr=False)

    @functools.cached_property
    def tables(self) -> Tables:
        return Tables(self.serialized)

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.serialized,)


def tables_of(handle: Any) -> Tables:
    if not isinstance(handle, Model):
        raise InvalidArgumentError("its input is not a SentencePiece model")
    return handle.tables


@lowering("SentencepieceOp", harmless=True)
def handle(b: OpBuilder, *, model: bytes) -> Model:
    if not model:
        raise InvalidArgumentError("it holds no model")
    return b.context.private(lambda: Model(model))
