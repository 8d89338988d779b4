"""Times decision forests of 300 trees against TensorFlow with YDF's op, on 1 row and on 1,000.

It needs an environment of its own: pip install . tensorflow==2.21.0 ydf ydf-tf==2.21.0.post1
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from timing import in_new_process, timed_round

import headrace

Table = dict[str, np.ndarray]

_TREES, _TRAINING_ROWS, _ROUNDS = 300, 10_000, 3
_BOOSTED = "GradientBoostedTreesLearner", {"early_stopping": "NONE"}
FORESTS: dict[str, tuple[str, dict[str, Any]]] = {
    "boosted": _BOOSTED,
    "random": ("RandomForestLearner", {"compute_oob_performances": False}),
    "boosted_oblique": (_BOOSTED[0], _BOOSTED[1] | {"split_axis": "SPARSE_OBLIQUE"}),
}


def table(rows: int, seed: int) -> Table:
    """Ten numbers, some of them missing, four categories, and a noisy label."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(10, rows)).astype(np.float32)
    score = x[0] * x[1] + np.sin(2 * x[2]) + x[3:].sum(0) / 3 + random.normal(size=rows) / 2
    x[random.random(x.shape) < 0.02] = np.nan
    columns = {f"number_{i}": column for i, column in enumerate(x)}
    for count in 3, 8, 16, 50:
        category = random.integers(count, size=rows)
        score += np.cos(category * count) / 2
        columns[f"one_of_{count}"] = np.char.add(b"kind ", category.astype("S")).astype(object)
    return columns | {"label": (score > 0).astype(np.int64)}


def save(folder: Path, name: str) -> None:
    import ydf

    learner, options = FORESTS[name]
    model = getattr(ydf, learner)(label="label", num_trees=_TREES, **options).train(
        table(_TRAINING_ROWS, seed=0), verbose=0
    )
    model.to_tensorflow_saved_model(str(folder), mode="tf")


def tensorflow(folder: Path) -> Callable[[Table], np.ndarray]:
    """Through a session's callable, as TensorFlow Serving runs it."""
    import tensorflow.compat.v1 as tf
    import ydf_tf  # noqa: F401 - it registers the op
    from tensorflow.core.protobuf.config_pb2 import CallableOptions

    session = tf.Session(graph=tf.Graph())
    with session.graph.as_default():
        served = tf.saved_model.load(session, ["serve"], str(folder)).signature_def
    inputs, outputs = served["serving_default"].inputs, served["serving_default"].outputs
    keys = list(inputs)
    wanted = CallableOptions(
        feed=[inputs[key].name for key in keys], fetch=[outputs["output"].name]
    )
    call = session._make_callable_from_options(wanted)
    return lambda rows: call(*(rows[key] for key in keys))[0]


def race(folder: Path) -> None:
    model = headrace.load(folder)
    engines = [tensorflow(folder), lambda rows: model(**rows)["output"]]
    for count in 1, 1000:
        # Requests differ, or the processor would learn the one way through the trees.
        requests = [table(count, seed) for seed in range(1, 1 + max(8, 1000 // count))]
        for rows in requests:
            del rows["label"]
            expected, got = (engine(rows) for engine in engines)
            np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-6)
        rounds = [[_seconds(engine, requests) for engine in engines] for _ in range(_ROUNDS)]
        theirs, ours = map(statistics.median, zip(*rounds))
        times = f"TensorFlow {theirs * 1e6:8.0f} µs   headrace {ours * 1e6:7.0f} µs"
        print(f"{folder.name:16} {count:5} rows   {times}   {theirs / ours:5.1f}x", flush=True)


def _seconds(engine: Callable[[Table], np.ndarray], requests: list[Table]) -> float:
    return timed_round(lambda: [*map(engine, requests)])[0] / len(requests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the models are saved here unless they are there")
    parser.add_argument("names", nargs="*", default=list(FORESTS), help=", ".join(FORESTS))
    arguments = parser.parse_args()
    for name in arguments.names:
        if not (arguments.folder / name).exists():
            in_new_process(save, arguments.folder / name, name)
        race(arguments.folder / name)


if __name__ == "__main__":
    main()
