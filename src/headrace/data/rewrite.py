"""Rewrites "map, then batch" in a tf.data.Dataset as "batch, then a vectorised map"."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeVar

from headrace.data.cloning import is_seeded, kind_of, rebuilt
from headrace.data.live import require_dataset, stages_of, tensorflow
from headrace.data.maps import BatchedMaps
from headrace.errors import MODEL_ERRORS, translate_errors
from headrace.vectorizer.values import Declined, Fallback

D = TypeVar("D")

_MAPS = ("Map", "ParallelMap", "MapAndBatch")
_BATCHES = ("Batch", "ParallelBatch", "MapAndBatch")
_PASSED_OVER = ("Prefetch", "Options", "Shuffle", "Repeat", "Take", "AssertCardinality")
"""A map gives the same elements whether it comes before one of these or after it."""


def vectorize(dataset: D) -> D:
    """A tf.data.Dataset with the same elements, whose maps work on whole batches.

    What cannot be rewritten stays as it is, and `explain` says why.
    """
    result: D = _Rewrite(dataset).result
    return result


def explain(dataset: Any) -> str:
    """For each map of a tf.data.Dataset, what `vectorize` does with it and why."""
    notes = _Rewrite(dataset).notes
    maps = [stage for stage in stages_of(dataset) if kind_of(stage) in _MAPS][::-1]
    unbatched = "unchanged: no batch follows it, or a stage between them needs its results"
    lines = [f"map({_label(stage)}): {notes.get(id(stage), unbatched)}" for stage in maps]
    return "\n".join(lines) or "the pipeline shows no map"


def _label(stage: Any) -> str:
    function = stage._map_func._func
    return str(getattr(function, "__name__", type(function).__name__))


def _listed(fallbacks: Sequence[Fallback]) -> str:
    lines = (f"\n  {op} {_user_name(node)!r}: {reason}" for node, op, reason in fallbacks)
    return "".join(dict.fromkeys(lines))


def _user_name(node: str) -> str:
    return re.sub(r"^map_\d+/StatefulPartitionedCall/", "", node)


class _Rewrite:
    @translate_errors()
    def __init__(self, dataset: Any) -> None:
        require_dataset(dataset)
        self.notes: dict[int, str] = {}
        """By the id of a map."""
        self._done: dict[int, Any] = {}
        self._uses = Counter(id(x) for stage in stages_of(dataset) for x in stage._inputs())
        self.result = self._visit(dataset)

    def _visit(self, stage: Any) -> Any:
        if id(stage) not in self._done:
            batched = self._batched(stage) if kind_of(stage) in _BATCHES else None
            self._done[id(stage)] = self._on_new_inputs(stage) if batched is None else batched
        return self._done[id(stage)]

    def _on_new_inputs(self, stage: Any) -> Any:
        inputs = [self._visit(source) for source in stage._inputs()]
        if all(new is old for new, old in zip(inputs, stage._inputs())):
            return stage
        try:
            return rebuilt(stage, inputs)
        except Declined as reason:
            for earlier in stages_of(stage):
                if self.notes.get(id(earlier), "").startswith("vectorised"):
                    self.notes[id(earlier)] = f"unchanged: {reason}"
            return stage

    def _batched(self, batch: Any) -> Any:
        """With as many of the maps before it as can be moved behind it, or None."""
        run = [batch] if kind_of(batch) == "MapAndBatch" else []
        stage = batch._input_dataset
        while kind_of(stage) in ("Map", "ParallelMap", *_PASSED_OVER):
            run.insert(0, stage)
            stage = stage._input_dataset
        for start, first in enumerate(run):
            if kind_of(first) in _MAPS:
                try:
                    return self._swapped(run[start:], batch)
                except Declined as reason:
                    self.notes[id(first)] = f"unchanged: {reason}"
                except MODEL_ERRORS as error:
                    self.notes[id(first)] = f"unchanged: {error}"
        return None

    def _swapped(self, run: Sequence[Any], batch: Any) -> Any:
        tf = tensorflow()
        maps = [stage for stage in run if kind_of(stage) in _MAPS]
        function = BatchedMaps(maps)
        fallbacks = function.result.fallbacks
        if fallbacks and not function.result.rules_applied:
            raise Declined(f"all of it would still run for each element{_listed(fallbacks)}")
        shuffles = [stage for stage in run if kind_of(stage) == "Shuffle"]
        if shuffles and function.has_seeded_draws:
            raise Declined("behind the shuffle, its seeded numbers would go to other elements")
        counts_passes = any(x._reshuffle_each_iteration and is_seeded(x) for x in shuffles)
        if counts_passes and any(self._uses[id(stage)] > 1 for stage in run):
            raise Declined("the seeded shuffle after it also serves another stage")
        source, prefetches = self._visit(run[0]._input_dataset), False
        for stage in run:
            if kind_of(stage) == "Prefetch":
                prefetches = True
            elif kind_of(stage) in _PASSED_OVER:
                source = rebuilt(stage, [source])
        is_parallel = any(kind_of(stage) != "Map" for stage in maps)
        result = _batch_then_map(source, batch, function, tf.data.AUTOTUNE if is_parallel else None)
        note = f"vectorised, but these run for each element:{_listed(fallbacks)}"
        for stage in maps:
            self.notes[id(stage)] = "vectorised together with the next map"
        self.notes[id(maps[-1])] = note if fallbacks else "vectorised"
        return result.prefetch(tf.data.AUTOTUNE) if prefetches else result


def _batch_then_map(source: Any, batch: Any, function: BatchedMaps, parallel: int | None) -> Any:
    from tensorflow.python.data.ops.dataset_ops import _RestructuredDataset

    tf, suffix = tensorflow(), "_t" if kind_of(batch) == "MapAndBatch" else ""
    size, drops = (getattr(batch, name + suffix) for name in ("_batch_size", "_drop_remainder"))
    if (drops := tf.get_static_value(drops)) is None:
        raise Declined("drop_remainder is not a constant")
    # A bad element raises its error even if it is among those that are dropped.
    drops_late = bool(drops) and function.result.can_fail

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def vectorized(*element: Any) -> Any:
        return function(*element)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def is_full(*element: Any) -> Any:
        column = next(x for x in tf.nest.flatten(element) if x is not None)
        return tf.shape(column, tf.int64)[0] == size

    batches = source.batch(size, bool(drops) and not drops_late)
    try:
        result = batches.map(vectorized, parallel)
    except ValueError as error:  # joined, the maps can show a shape error that each alone hides
        problem = str(error).strip().partition("\n")[0]
        raise Declined(f"TensorFlow refuses its batched form: {problem}") from None
    if drops_late:
        result = result.filter(is_full)
        count = tf.get_static_value(batch.cardinality())
        if count is not None and count != tf.data.UNKNOWN_CARDINALITY:
            result = result.apply(tf.data.experimental.assert_cardinality(count))
    if result.element_spec != batch.element_spec:
        result = _RestructuredDataset(result, batch.element_spec)
    return result
