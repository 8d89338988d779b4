"""Reads the random state that a live dataset has fixed: a shuffle's seeds, a cache's elements.

Every dataset built on it sees the same outcome, which is what keeps `take` and `skip` apart.
TensorFlow holds the outcome in a resource, of which a graph has only the handle.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any

from headrace.data.live import graph_of, tensorflow
from headrace.errors import UnimplementedError
from headrace.vectorizer.effects import PYTHON_CALLS, RANDOM

_SHUFFLE, _CACHE, _SNAPSHOT = "ShuffleDatasetV3", "CacheDatasetV2", "SnapshotDatasetV2"
_RANDOM = "RandomDatasetV2"
_BY_POSITION = "TakeDataset", "SkipDataset", "ShardDataset", "ZipDataset"


def seeds_of(stage: Any) -> tuple[int, int]:
    """Those that a shuffle with one order for all passes has drawn."""
    graph = _Graph(graph_of(stage))
    return _seeds(graph, graph.input(graph.result, 0))


def cache_to_share(stage: Any) -> Any:
    """The handle of a cache's memory, or None if filling another would give the same elements."""
    graph = _Graph(graph_of(stage))
    cache = graph.input(graph.result, 0)
    return graph.tensor(cache, 2) if graph.is_by_chance(cache) else None


def settle(graph_def: Any) -> None:
    """Put what the handles stand for into a dataset's graph, so that it needs none of them."""
    graph = _Graph(graph_def)
    graph.merge_copies()
    for node in list(graph.upstream(graph.result)):
        if node.op == _CACHE and graph.is_by_chance(node):
            _settle_cache(graph, node)
        elif node.op == _SNAPSHOT and graph.is_by_chance(node):
            _have_written(graph.dataset(node))
    for node in list(graph.upstream(graph.result)):
        if node.op == _SHUFFLE and not _reshuffles(node):
            _settle_shuffle(graph, node)
    needed = {node.name for node in graph.upstream(graph.result)}
    for position, node in reversed(list(enumerate(graph_def.node))):
        if node.name not in needed:
            del graph_def.node[position]
        elif _is_handle(node):
            node.op = "DummySeedGenerator"
            node.ClearField("attr")


def _have_written(dataset: Any) -> None:
    """A whole pass makes TensorFlow write the file, which our own stage then reads."""
    from headrace.tf_jit.tensors import our_errors  # it imports TensorFlow

    if dataset.cardinality() != tensorflow().data.INFINITE_CARDINALITY:
        with our_errors():
            collections.deque(dataset, maxlen=0)


def _settle_shuffle(graph: _Graph, node: Any) -> None:
    tf = tensorflow()
    for position, seed in enumerate(_seeds(graph, node), 2):
        value = graph.input(node, position).attr["value"].tensor
        value.CopyFrom(tf.make_tensor_proto(seed, tf.int64))


def _seeds(graph: _Graph, shuffle: Any) -> tuple[int, int]:
    """They show in an iterator's saved state. That grows with the buffer, hence a small twin."""
    tf = tensorflow()
    source = tf.data.Dataset.range(0)
    twin = tf.raw_ops.ShuffleDatasetV3(
        input_dataset=source._variant_tensor,
        buffer_size=1,
        seed=0,
        seed2=0,
        seed_generator=graph.tensor(shuffle, 4),
        reshuffle_each_iteration=False,
        **source._flat_structure,
    )
    iterator = iter(tf.data.experimental.from_variant(twin, source.element_spec))
    state = tf.raw_ops.SerializeIterator(resource_handle=iterator._iterator_resource)
    for keys, compressed in map(_decoded, tf.unstack(state)):
        if "seed2" in keys:
            types = {"output_types": [tf.int64] * len(keys), "output_shapes": [[]] * len(keys)}
            values = tf.raw_ops.UncompressElement(compressed=compressed, **types)
            return int(values[keys.index("seed")]), int(values[keys.index("seed2")])
    raise UnimplementedError("TensorFlow does not tell the order that a shuffle has fixed")


def _decoded(state: Any) -> tuple[list[str], Any]:
    """The keys of one stage's saved state, and their values as a compressed element."""
    from tensorflow.core.framework.tensor_pb2 import TensorProto, VariantTensorDataProto

    tf = tensorflow()
    content = TensorProto.FromString(tf.io.serialize_tensor(state).numpy()).tensor_content
    after_length = next(i for i, byte in enumerate(content, 1) if byte < 0x80)  # a varint
    data = VariantTensorDataProto.FromString(content[after_length:])
    compressed = tf.io.parse_tensor(data.tensors[0].SerializeToString(), tf.variant)
    return data.metadata.decode().split("@@")[1:], compressed


def _settle_cache(graph: _Graph, node: Any) -> None:
    """A cache that is still empty has fixed nothing, but has to before its elements are split."""
    from headrace.tf_jit.tensors import our_errors  # it imports TensorFlow

    tf = tensorflow()
    in_file = graph.tensor(node, 1).numpy()
    is_full = tf.io.gfile.exists(in_file + b".index") if in_file else _is_full(graph, node)
    if not is_full and not graph.is_split(node):
        return
    cached = graph.dataset(node)
    if cached.cardinality() == tf.data.INFINITE_CARDINALITY or (in_file and is_full):
        return
    if in_file:
        _have_written(cached)
        return
    with our_errors():
        graph.replace(node, graph_of(_in_memory(cached)))


def _is_full(graph: _Graph, cache: Any) -> bool:
    """A full cache ignores its input, and an input that fails leaves an empty one empty."""
    tf = tensorflow()
    failing = tf.data.Dataset.range(0).apply(tf.data.experimental.assert_cardinality(1))
    specs = _specs(cache)
    twin = tf.raw_ops.CacheDatasetV2(
        input_dataset=failing._variant_tensor,
        filename="",
        cache=graph.tensor(cache, 2),
        output_types=[spec.dtype for spec in specs],
        output_shapes=[spec.shape for spec in specs],
    )
    try:
        tf.data.experimental.from_variant(twin, specs).take(1).get_single_element()
    except (tf.errors.FailedPreconditionError, tf.errors.InvalidArgumentError):
        return False
    return True


def _in_memory(dataset: Any) -> Any:
    tf = tensorflow()
    if all(spec.shape.is_fully_defined() for spec in dataset.element_spec):
        if parts := list(dataset.batch(1024)):
            columns = tuple(tf.concat(column, 0) for column in zip(*parts))
            return tf.data.Dataset.from_tensor_slices(columns)
    elif elements := list(dataset):
        return tf.data.experimental.from_list(elements)
    return tf.data.Dataset.range(0)


def _specs(node: Any) -> tuple[Any, ...]:
    tf = tensorflow()
    pairs = zip(node.attr["output_shapes"].list.shape, node.attr["output_types"].list.type)
    return tuple(tf.TensorSpec(shape, tf.as_dtype(dtype)) for shape, dtype in pairs)


def _reshuffles(node: Any) -> bool:
    return node.op == _SHUFFLE and bool(node.attr["reshuffle_each_iteration"].b)


def _is_handle(node: Any) -> bool:
    resource = tensorflow().resource.as_datatype_enum
    return bool(node.op == "Const" and node.attr["dtype"].type == resource)


class _Graph:
    """A dataset's GraphDef, which it changes in place."""

    def __init__(self, graph_def: Any) -> None:
        self._def = graph_def
        self._nodes = {node.name: node for node in graph_def.node}
        self._functions = {f.signature.name: f for f in graph_def.library.function}
        (self.result,) = (node for node in graph_def.node if node.op == "_Retval")

    def input(self, node: Any, position: int) -> Any:
        return self._nodes[node.input[position].lstrip("^").partition(":")[0]]

    def tensor(self, node: Any, position: int) -> Any:
        """The value of an input that is a constant."""
        value = self.input(node, position).attr["value"].tensor
        return tensorflow().io.parse_tensor(value.SerializeToString(), value.dtype)

    def upstream(self, last: Any, *, past_reshuffles: bool = True) -> Iterator[Any]:
        pending, seen = [last], {last.name}
        while pending:
            yield (node := pending.pop())
            for position in range(len(node.input) * (past_reshuffles or not _reshuffles(node))):
                if (source := self.input(node, position)).name not in seen:
                    seen.add(source.name)
                    pending.append(source)

    def is_by_chance(self, last: Any) -> bool:
        """Whether two passes may differ."""
        nodes, seen = list(self.upstream(last)), set[str]()
        if any(_reshuffles(node) or node.op.startswith("RandomDataset") for node in nodes):
            return True
        in_functions = len(nodes)
        for node in nodes:
            called = (f.name for x in node.attr.values() for f in (x.func, *x.list.func))
            for name in {node.op, *called} & self._functions.keys() - seen:
                seen.add(name)
                nodes += self._functions[name].node_def
        drawing = RANDOM | {_SHUFFLE, "RngReadAndSkip"} | PYTHON_CALLS
        return any(node.op in drawing for node in nodes[in_functions:])

    def is_split(self, source: Any) -> bool:
        """Whether a later stage chooses or pairs its elements by their position."""
        choosers = (node for node in self.upstream(self.result) if node.op in _BY_POSITION)
        return any(
            node.name == source.name
            for chooser in choosers
            for node in self.upstream(chooser, past_reshuffles=False)
        )

    def merge_copies(self) -> None:
        """A stage is written once for each use, but all uses share its state."""
        first: dict[bytes, str] = {}
        for node in self._def.node:
            if node.op in (_SHUFFLE, _CACHE, _RANDOM) and _is_handle(
                handle := self.input(node, -1)
            ):
                key = handle.attr["value"].SerializeToString()
                self._redirect(node, first.setdefault(key, node.name))

    def dataset(self, node: Any) -> Any:
        """In TensorFlow, where it shares its state with the stage that the node was made from."""
        tf, whole = tensorflow(), self.result.input[0]
        self.result.input[0] = node.name
        variant = tf.raw_ops.DatasetFromGraph(graph_def=self._def.SerializeToString())
        self.result.input[0] = whole
        return tf.data.experimental.from_variant(variant, _specs(node))

    def replace(self, node: Any, other: Any) -> None:
        """By the dataset of another graph, which has no functions."""
        for new in other.node:
            new.name = f"{node.name}/{new.name}"
            new.input[:] = [f"{node.name}/{name}" for name in new.input]
            if new.op == "_Retval":
                self._redirect(node, new.input[0])
            else:
                self._def.node.append(new)
                self._nodes[new.name] = self._def.node[-1]

    def _redirect(self, old: Any, new: str) -> None:
        for node in self._def.node:
            if old.name in node.input:
                node.input[:] = [new if name == old.name else name for name in node.input]
