"""Finds the message type that a node names, in its `descriptor_source`."""

from __future__ import annotations

from typing import Any

import numpy as np

from headrace.formats.descriptors import linked_message_type, message_type_in
from headrace.ir.core import NeedsLibrary
from headrace.ops.builder import OpBuilder
from headrace.ops.parsing.files import content_of

_INLINE, _LOCAL = b"bytes://", (b"", b"local://")


def message_type_of(b: OpBuilder, source: bytes, name: str) -> Any:
    """Its descriptor."""
    if not (b.eager or source in _LOCAL or source.startswith(_INLINE)):
        raise NeedsLibrary("its descriptors are in a file")

    def find() -> Any:
        if source in _LOCAL:
            return linked_message_type(name)
        if source.startswith(_INLINE):
            return message_type_in(source.removeprefix(_INLINE), name)
        return message_type_in(bytes(content_of(b.context, np.array(source, object))), name)

    return b.context.private(find) if b.context.host else find()
