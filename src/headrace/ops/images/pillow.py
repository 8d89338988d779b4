"""The way to Pillow, which is optional and slow to import."""

from __future__ import annotations

import contextlib
import io
import struct
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from headrace.errors import InvalidArgumentError, UnimplementedError

_DAMAGE = OSError, SyntaxError, EOFError, IndexError, ValueError, struct.error


def image_module() -> ModuleType:
    try:
        from PIL import Image
    except ImportError:
        raise UnimplementedError(
            "image files need Pillow; install it with: pip install 'headrace[image]'"
        ) from None
    return Image


@contextlib.contextmanager
def opened(contents: bytes, kind: str) -> Iterator[Any]:
    """An image with its header read. What goes wrong in decoding it is an InvalidArgumentError."""
    module = image_module()
    damaged = *_DAMAGE, module.DecompressionBombError
    try:
        with module.open(io.BytesIO(contents), formats=[kind]) as image:
            yield image
    except damaged as error:
        raise InvalidArgumentError(f"invalid {kind} data: {error}") from None
