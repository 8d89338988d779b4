"""Copies a tf.data stage onto other inputs, without tracing its function again."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from headrace.data.live import tensorflow
from headrace.data.settled import cache_to_share, seeds_of
from headrace.errors import UnimplementedError
from headrace.vectorizer.values import Declined

_BY_METHOD: dict[str, Callable[..., Any]] = {
    "AssertCardinality": lambda old, x: x.apply(
        tensorflow().data.experimental.assert_cardinality(old._expected_cardinality)
    ),
    "Batch": lambda old, x: x.batch(old._batch_size, old._drop_remainder),
    "Concatenate": lambda _, x, y: x.concatenate(y),
    "DenseToSparseBatch": lambda old, x: x.sparse_batch(old._batch_size, old._row_shape),
    "DirectedInterleave": lambda old, choices, *xs: choices.choose_from_datasets(
        xs, choices, old._stop_on_empty_dataset
    ),
    "IgnoreErrors": lambda _, x: x.ignore_errors(),
    "Options": lambda old, x: x.with_options(old.options()),
    "PaddedBatch": lambda old, x: x.padded_batch(
        old._batch_size, old._padded_shapes, old._padding_values, old._drop_remainder
    ),
    "ParallelBatch": lambda old, x: x.batch(
        old._batch_size, old._drop_remainder, old._num_parallel_calls
    ),
    "Prefetch": lambda old, x: x.prefetch(old._buffer_size),
    "Rebatch": lambda old, x: x.rebatch(old._batch_sizes, old._drop_remainder),
    "Repeat": lambda old, x: x.repeat(old._count),
    "Restructured": lambda old, x: type(old)(x, old.element_spec),
    "Shard": lambda old, x: x.shard(old._num_shards, old._index),
    "Skip": lambda old, x: x.skip(old._count),
    "Take": lambda old, x: x.take(old._count),
    "Unique": lambda _, x: x.unique(),
    "Window": lambda old, x: x.window(old._size, old._shift, old._stride, old._drop_remainder),
    "Zip": lambda old, *xs: xs[0].zip(tensorflow().nest.pack_sequence_as(old._datasets, xs)),
}

# Their methods would trace the function again, or leave the state behind. Such a stage keeps each
# input and attr of its op under the same name, with an underscore before it.
_BY_OP = {
    "Cache": "CacheDatasetV2",
    "Filter": "FilterDataset",
    "FlatMap": "FlatMapDataset",
    "GroupByReducer": "GroupByReducerDataset",
    "GroupByWindow": "GroupByWindowDataset",
    "Interleave": "InterleaveDataset",
    "Map": "MapDataset",
    "ParallelInterleave": "ParallelInterleaveDatasetV4",
    "ParallelMap": "ParallelMapDatasetV2",
    "Scan": "ScanDataset",
    "Shuffle": "ShuffleDatasetV3",
    "TakeWhile": "TakeWhileDataset",
    "Unbatch": "UnbatchDataset",
}


def kind_of(stage: Any) -> str:
    """`Map` for a `_MapDataset`, and so on. A user's class keeps its whole name."""
    name = type(stage).__name__
    is_own = type(stage).__module__.startswith("tensorflow.")
    return name.lstrip("_").removesuffix("Dataset") if is_own else f"class {name}"


def rebuilt(stage: Any, inputs: Sequence[Any]) -> Any:
    tf, kind = tensorflow(), kind_of(stage)
    if kind in _BY_METHOD:
        return _BY_METHOD[kind](stage, *inputs)
    if kind not in _BY_OP:
        raise Declined(f"headrace cannot rebuild the {kind} stage that comes later")
    op, source = getattr(tf.raw_ops, _BY_OP[kind]), tf.data.experimental.to_variant(inputs[0])
    arguments = _arguments(stage, inspect.signature(op).parameters) | _settled(stage)
    return _stage_class()(op(**arguments | {"input_dataset": source}), stage, inputs)


@functools.cache
def _stage_class() -> Any:
    class Rebuilt(tensorflow().data.Dataset):  # type: ignore[misc]
        def __init__(self, variant: Any, original: Any, inputs: Sequence[Any]) -> None:
            self._original, self._sources = original, list(inputs)  # it owns a shared cache
            super().__init__(variant)

        @property
        def element_spec(self) -> Any:
            return self._original.element_spec

        def _inputs(self) -> list[Any]:
            return self._sources

        def _functions(self) -> Any:
            return self._original._functions()

    return Rebuilt


def _arguments(stage: Any, names: Any) -> dict[str, Any]:
    tf, found = tensorflow(), stage._flat_structure
    for name in (name for name in names if f"_{name}" in vars(stage)):
        found[name] = value = vars(stage)[f"_{name}"]
        if name.endswith("_func"):
            found |= {
                name: value.function,
                f"{name}_other_arguments": value.function.captured_inputs,
            }
    for wrapper in stage._functions():
        function = wrapper.function
        found |= {"f": function, "predicate": function, "other_arguments": function.captured_inputs}
    if "initial_state" in names:
        from tensorflow.python.data.util.structure import to_tensor_list

        state = to_tensor_list(stage._state_structure, stage._initial_state)
        found |= {"initial_state": state, "preserve_cardinality": True}
    if "seed_generator" in names:
        found["seed_generator"] = tf.raw_ops.DummySeedGenerator()
    if "cache" in names:
        found["cache"] = tf.raw_ops.DummyMemoryCache()
    return {name: found[name] for name in names if name in found}


def is_seeded(shuffle: Any) -> bool:
    return any(tensorflow().get_static_value(x) != 0 for x in (shuffle._seed, shuffle._seed2))


def _settled(stage: Any) -> dict[str, Any]:
    """The inputs that give a new stage what this one has left to chance once and for all."""
    kind = kind_of(stage)
    is_fixed = kind == "Shuffle" and not (stage._reshuffle_each_iteration or is_seeded(stage))
    if not is_fixed and kind != "Cache":
        return {}
    tf = tensorflow()
    if not (tf.executing_eagerly() and tf.__internal__.tf2.enabled()):
        raise Declined(f"inside a graph, a new {kind} stage would not share this one's order")
    try:
        if is_fixed:
            return dict(zip(("seed", "seed2"), seeds_of(stage)))
        return {} if (handle := cache_to_share(stage)) is None else {"cache": handle}
    except UnimplementedError as problem:
        raise Declined(str(problem)) from None
