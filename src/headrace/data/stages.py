"""Makes one of TensorFlow's stages again on other inputs, without tracing its function anew."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from typing import Any

from headrace.data.live import tensorflow
from headrace.data.settled import cache_to_share, seeds_of
from headrace.errors import UnimplementedError
from headrace.vectorizer.values import Declined

# A stage keeps each input and attr of its op under the same name, with an underscore before it.
_OPS = {
    "Batch": "BatchDatasetV2",
    "Cache": "CacheDatasetV2",
    "Filter": "FilterDataset",
    "FlatMap": "FlatMapDataset",
    "Interleave": "InterleaveDataset",
    "Map": "MapDataset",
    "PaddedBatch": "PaddedBatchDatasetV2",
    "ParallelBatch": "ParallelBatchDataset",
    "ParallelInterleave": "ParallelInterleaveDatasetV4",
    "ParallelMap": "ParallelMapDatasetV2",
    "Prefetch": "PrefetchDataset",
    "Repeat": "RepeatDataset",
    "Shard": "ShardDataset",
    "Shuffle": "ShuffleDatasetV3",
    "Skip": "SkipDataset",
    "Take": "TakeDataset",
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
    if kind == "Options":
        return inputs[0].with_options(stage.options())
    if kind == "Concatenate":
        return inputs[0].concatenate(inputs[1])
    if kind == "Zip":
        return tf.data.Dataset.zip(tf.nest.pack_sequence_as(stage._datasets, inputs))
    if kind == "Restructured":
        return type(stage)(inputs[0], stage.element_spec)
    if kind == "AssertCardinality":
        return type(stage)(inputs[0], stage._expected_cardinality)
    if kind not in _OPS:
        raise Declined(f"headrace cannot rebuild the {kind} stage that comes later")
    other = copy.copy(stage)
    other._input_dataset = inputs[0]
    other._original = stage  # it owns the cache that they may share
    op = getattr(tf.raw_ops, _OPS[kind])
    arguments = _arguments(other, inspect.signature(op).parameters) | _settled(stage)
    tf.data.Dataset.__init__(other, op(**arguments))
    return other


def _arguments(stage: Any, names: Any) -> dict[str, Any]:
    tf = tensorflow()
    found = {name: vars(stage)[f"_{name}"] for name in names if f"_{name}" in vars(stage)}
    found |= stage._common_args | {"input_dataset": stage._input_dataset._variant_tensor}
    for wrapper in stage._functions():
        function = wrapper.function
        found |= {"f": function, "predicate": function, "other_arguments": function.captured_inputs}
    for name in {"padded_shapes", "padding_values"} & found.keys():
        found[name] = tf.nest.flatten(found[name])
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
