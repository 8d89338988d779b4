"""Faster tf.data pipelines: vectorised for TensorFlow to run, or run by headrace."""

from __future__ import annotations

from headrace.data.capture import from_tensorflow
from headrace.data.pipeline import Pipeline, load
from headrace.data.rewrite import explain, vectorize

__all__ = ["Pipeline", "explain", "from_tensorflow", "load", "vectorize"]


def __dir__() -> list[str]:
    return __all__
