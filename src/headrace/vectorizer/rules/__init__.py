"""How each op works on a whole batch, a file per family."""

from headrace.vectorizer.rules import (
    control,
    elementwise,
    gathers,
    images,
    products,
    ragged,
    random,
    reductions,
    shapes,
    slices,
    strings,
)

__all__ = [
    "control",
    "elementwise",
    "gathers",
    "images",
    "products",
    "ragged",
    "random",
    "reductions",
    "shapes",
    "slices",
    "strings",
]
