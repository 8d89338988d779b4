"""A served model on disk, with a stream of differing requests, and the engines that answer them."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from workloads import Tensors, difference

Server = Callable[[Tensors], Tensors]

_REQUESTS = "requests.pickle"  # NumPy's own files drop the zero bytes at the end of a string


class Served(NamedTuple):
    function: Callable[..., dict[str, Any]]
    specs: dict[str, Any]
    """A `tf.TensorSpec` for each input."""
    state: Any
    """The variables and tables that the function uses."""
    requests: list[Tensors]

    def save(self, folder: Path) -> None:
        import tensorflow as tf

        module = tf.Module()
        module.state = self.state
        named = {key: tf.TensorSpec(x.shape, x.dtype, key) for key, x in self.specs.items()}
        concrete = tf.function(self.function).get_concrete_function(**named)
        tf.saved_model.save(module, str(folder / "model"), concrete)
        (folder / _REQUESTS).write_bytes(pickle.dumps(self.requests))


def find(root: Path) -> Iterator[Path]:
    """The folders of served models at or under `root`."""
    return (path.parent for path in sorted(root.rglob(_REQUESTS)))


def requests_of(folder: Path) -> list[Tensors]:
    return pickle.loads((folder / _REQUESTS).read_bytes())


def load_tensorflow(folder: Path) -> Server:
    """As TensorFlow Serving runs it: a session's callable, which spends the least in Python."""
    import tensorflow.compat.v1 as tf
    from tensorflow.core.protobuf.config_pb2 import CallableOptions

    session = tf.Session(graph=tf.Graph())
    with session.graph.as_default():
        loaded = tf.saved_model.load(session, ["serve"], str(folder / "model"))
    signature = loaded.signature_def["serving_default"]
    feeds, fetches = (
        {key: x.name for key, x in side.items()} for side in (signature.inputs, signature.outputs)
    )
    options = CallableOptions(feed=feeds.values(), fetch=fetches.values())
    run = session._make_callable_from_options(options)
    return lambda request: dict(zip(fetches, run(*map(request.get, feeds))))


def require_same(folder: Path, answers: list[Tensors], expected: list[Tensors]) -> None:
    for number, (got, want) in enumerate(zip(answers, expected, strict=True)):
        for key in want:
            if why := difference(got[key], want[key]):
                raise ValueError(f"{folder.name}, request {number}: {key} is wrong: {why}")
