"""Outlines of boxes, drawn over images."""

from __future__ import annotations

import numpy as np

from headrace.dtypes import FLOAT32, INT64, Array
from headrace.errors import InvalidArgumentError
from headrace.ops import host_shapes
from headrace.ops.host_arrays import require_rank
from headrace.ops.registry import host_kernel

# Yellow, blue, red, lime, purple, olive, maroon, navy, aqua and fuchsia, in halves.
_PALETTE = ("220", "002", "200", "020", "101", "110", "100", "001", "022", "202")


def _palette(colors: Array | None, channels: int) -> Array:
    if colors is not None:
        require_rank(2, colors=colors)
        if colors.shape[1] < channels:
            raise InvalidArgumentError(f"colors {list(colors.shape)} lack {channels} channels")
        if colors.size:
            return colors[:, :channels]
    if channels == 1:
        return np.ones((1, 1))
    return np.array([[int(half) / 2 for half in f"{rgb}2"[:channels]] for rgb in _PALETTE])


@host_kernel("DrawBoundingBoxes", "DrawBoundingBoxesV2", shapes=host_shapes.like_first)
def draw_bounding_boxes(images: Array, boxes: Array, colors: Array | None = None) -> Array:
    require_rank(4, images=images)
    require_rank(3, boxes=boxes)
    batch, height, width, channels = images.shape
    if channels not in (1, 3, 4):
        raise InvalidArgumentError(f"images must have 1, 3 or 4 channels, not {channels}")
    if (boxes.shape[0], boxes.shape[2]) != (batch, 4):
        raise InvalidArgumentError(f"boxes must be [{batch}, n, 4], not {list(boxes.shape)}")
    palette, drawn = _palette(colors, channels), images.copy()
    corners = (boxes * np.array([height - 1, width - 1] * 2, FLOAT32)).astype(INT64)
    for canvas, its_corners in zip(drawn, corners.tolist()):
        for number, (top, left, bottom, right) in enumerate(its_corners):
            if bottom < max(top, 0) or right < max(left, 0):
                continue
            colour = palette[number % len(palette)]
            rows = [row for row in (top, bottom) if 0 <= row < height]
            columns = [column for column in (left, right) if 0 <= column < width]
            canvas[rows, max(left, 0) : right + 1] = colour
            canvas[max(top, 0) : bottom + 1, columns] = colour
    return drawn
