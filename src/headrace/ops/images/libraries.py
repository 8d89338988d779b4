"""Imports the codecs of the `image` extra late, since they are optional and slow to load.

They wrap the libraries that TensorFlow uses. No one package has all that is needed:

- simplejpeg decodes JPEGs. Only it can pair libjpeg's fast DCT with smooth upsampling.
- imagecodecs has libpng, giflib and libjxl.
- Pillow encodes JPEGs, plays WebP animations, and decodes the few JPEGs that simplejpeg refuses.
"""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType

from headrace.errors import InvalidArgumentError, UnimplementedError
from headrace.formats.filesystem.streams import require_inflatable

_TOO_MANY_PIXELS = 1 << 29  # as in TensorFlow


def library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UnimplementedError(
            f"image files need {error.name}; install it with: pip install 'headrace[image]'"
        ) from None


@contextlib.contextmanager
def decoding(kind: str, *more: type[Exception]) -> Iterator[None]:
    """Goes around a codec's call, whose failure means that the file is damaged."""
    damage: tuple[type[Exception], ...] = ValueError, RuntimeError, OSError, SyntaxError, EOFError
    try:
        yield
    except damage + more as error:
        raise InvalidArgumentError(f"invalid {kind} data: {error}") from None


def require_room(height: int, width: int, bytes_per_pixel: int) -> None:
    """A header of a few bytes can ask for any size."""
    if not 0 < height * width < _TOO_MANY_PIXELS:
        raise InvalidArgumentError(f"an image cannot have {height} by {width} pixels")
    require_inflatable(height * width * bytes_per_pixel, "the image")
