"""Plain TensorFlow, for `verify` to compare with: its own kernels, and no rewriting."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from headrace import errors
from headrace.dtypes import Array
from headrace.formats.saved_model.model_file import ModelFile
from headrace.graph.model import Node, Port
from headrace.graph.passes.calls import is_call


class Oracle:
    """TensorFlow reads the file by itself, so that a fault in headrace's reader shows too."""

    def __init__(self, file: ModelFile, fed: Iterable[Port] = ()) -> None:
        self.tf = tf = _import_tensorflow()
        config = tf.ConfigProto(allow_soft_placement=True, device_count={"GPU": 0})
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
        # A call that is not inlined runs Grappler. But TensorFlow inlines before it feeds, and the
        # users of an inlined call then take its own results in place of the fed ones.
        feeds_call = any(is_call(file.graph.nodes[port.node], file.graph.library) for port in fed)
        config.graph_options.optimizer_options.do_function_inlining = not feeds_call
        self.graph = tf.Graph()
        self._session = tf.Session(graph=self.graph, config=config)
        try:
            with self.graph.as_default():
                self._load(file)
        except Exception as error:
            problem = f"TensorFlow cannot load the model: {_summary(error)}"
            raise errors.FailedPreconditionError(problem) from error

    def _load(self, file: ModelFile) -> None:
        tf, path = self.tf, file.stored.path
        if file.kind == "SavedModel" and path.stem == "saved_model":
            tf.saved_model.load(self._session, sorted(file.tags), str(path.parent))
            return
        stored = file.stored.message
        if file.kind == "GraphDef":
            tf.import_graph_def(tf.GraphDef.FromString(stored.SerializeToString()), name="")
            return
        if file.kind == "SavedModel":  # under another name, as a TF1 Hub module is
            stored = next(m for m in stored.meta_graphs if set(m.meta_info_def.tags) == file.tags)
        saver = tf.train.import_meta_graph(tf.MetaGraphDef.FromString(stored.SerializeToString()))
        if saver and file.restore:
            saver.restore(self._session, str(file.restore.prefix))
        self._session.run(file.init_ops, {k: str(path) for k, path in file.asset_feeds.items()})

    def run(self, fetches: Sequence[Any], feeds: Mapping[Any, Any]) -> list[Array]:
        """Raises headrace's error of the same name as TensorFlow's."""
        with self._translated_errors():
            results = self._session.run(list(fetches), dict(feeds))
        return [np.array(x, object) if isinstance(x, bytes) else np.asarray(x) for x in results]

    def plain_outputs(self, node: str) -> list[str]:
        """The names of those that hold numbers or strings, and are no reference to state."""
        tf, outputs = self.tf, self.graph.get_operation_by_name(node).outputs
        hidden = (tf.resource, tf.variant)
        return [x.name for x in outputs if x.dtype == x.dtype.base_dtype and x.dtype not in hidden]

    def add_copies(self, function: str, copies: Mapping[str, Node]) -> None:
        """Add nodes of a library function to the graph, with the names and edges of `copies`."""
        library = self.graph.as_graph_def().library
        stored = next((f for f in library.function if f.signature.name == function), None)
        if stored is None:
            raise errors.UnimplementedError(f"function {function!r} is not stored in the model")
        addition, own = self.tf.GraphDef(), {node.name for node in copies.values()}
        outside: dict[Port, str] = {}
        addition.versions.CopyFrom(self.graph.graph_def_versions)
        for original in (node for node in stored.node_def if node.name in copies):
            copy = copies[original.name]
            node = addition.node.add(name=copy.name, op=original.op)
            for key in (key for key in original.attr if key[:1] != "_"):
                node.attr[key].CopyFrom(original.attr[key])
            for port in copy.inputs:
                if port.node not in own and port not in outside:
                    outside[port] = f"argument_{len(self.graph.get_operations())}_{len(outside)}"
                node.input.append(outside.get(port, str(port)))
            node.input.extend(f"^{name}" for name in copy.controls if name in own)
        tensors = {name: self.graph.get_tensor_by_name(str(port)) for port, name in outside.items()}
        for name, tensor in tensors.items():
            stand_in = addition.node.add(name=name, op="Placeholder")
            stand_in.attr["dtype"].type = tensor.dtype.base_dtype.as_datatype_enum
        with self._translated_errors(), self.graph.as_default():
            self.tf.import_graph_def(addition, tensors, name="")

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except (self.tf.errors.OpError, ValueError, TypeError) as error:
            is_refusal = isinstance(error, ValueError | TypeError)
            fallback = errors.InvalidArgumentError if is_refusal else errors.Error
            raise getattr(errors, type(error).__name__, fallback)(_summary(error)) from error


def _import_tensorflow() -> Any:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        tf = importlib.import_module("tensorflow").compat.v1
    except ImportError as error:
        raise errors.FailedPreconditionError(
            f"comparing needs TensorFlow ({error}). Install it with: pip install tensorflow"
        ) from None
    tf.logging.set_verbosity(tf.logging.ERROR)
    return tf


def _summary(error: Exception) -> str:
    """The cause, without the Python stack that TensorFlow puts around it."""
    text = str(getattr(error, "message", error)).partition("Original stack trace")[0]
    lines = [line.strip() for line in text.splitlines()]
    noise = ("Graph execution error", "Detected at node", "File ", "Node: ", "[[")
    return " ".join(line for line in lines if line and not line.startswith(noise))[:500]
