"""Time served models that are large in one way, beside TensorFlow: in words, or in features.

It saves the models in the folder unless they are there. Each start is in a process of its own, and
counts from the load to the first answer, after the engine's import. headrace starts "cold", with an
empty cache, and then "warm".
"""

from __future__ import annotations

import argparse
import importlib
import os
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from streams import Served, Server, find, load_tensorflow, requests_of, require_same
from timing import in_new_process, peak_megabytes, timed_pass
from workloads import Tensors

LOOKUPS = 10_000
"""The words in a request. One in eleven is unknown."""

_MODULES = {"headrace": "headrace.model", "tensorflow": "tensorflow.compat.v1"}


class Start(NamedTuple):
    first_answer: float
    request: float
    megabytes: float
    answers: list[Tensors]


def save_vocabulary(folder: Path, words: int) -> None:
    import tensorflow as tf

    drawn = np.random.default_rng(0).integers(words * 11 // 10, size=(30, LOOKUPS))
    requests = [{"words": np.array([b"word%d" % i for i in row], object)} for row in drawn]
    with tempfile.TemporaryDirectory() as scratch:  # saving copies it into the model
        file = Path(scratch, "vocabulary.txt")
        file.write_text("".join(f"word{i}\n" for i in range(words)))
        index = tf.lookup.TextFileIndex
        lines = tf.lookup.TextFileInitializer(
            str(file), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
        )
        table, specs = (
            tf.lookup.StaticHashTable(lines, -1),
            {"words": tf.TensorSpec([None], tf.string)},
        )
        Served(lambda words: {"ids": table.lookup(words)}, specs, table, requests).save(folder)


def save_clicks(folder: Path, name: str, features: int) -> None:
    import make_served

    make_served.save(folder, getattr(make_served, name), features)


def load_headrace(folder: Path) -> Server:
    from headrace import load

    signature = load(folder / "model").signatures["serving_default"]
    return lambda request: signature(**request)


def start(folder: Path, engine: str) -> Start:
    importlib.import_module(_MODULES[engine])
    requests, began = requests_of(folder), time.perf_counter()
    serve = (load_headrace if engine == "headrace" else load_tensorflow)(folder)
    serve(requests[0])
    first_answer = time.perf_counter() - began
    times, answers = zip(*(timed_pass(serve, requests) for _ in range(4)))
    return Start(first_answer, np.median(times[1:], axis=0).mean(), peak_megabytes(), answers[-1])


def compare(folder: Path) -> dict[str, Start]:
    with tempfile.TemporaryDirectory() as os.environ["HEADRACE_CACHE"]:
        engines = {"TensorFlow": "tensorflow", "cold": "headrace", "warm": "headrace"}
        starts = {label: in_new_process(start, folder, x) for label, x in engines.items()}
    for label in "cold", "warm":
        require_same(folder, starts[label].answers, starts["TensorFlow"].answers)
    return starts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--words", type=int, nargs="*", default=[5_000_000])
    parser.add_argument("--features", type=int, nargs="*", default=[30, 300])
    arguments = parser.parse_args()
    models = {f"vocabulary_{n}": (save_vocabulary, n) for n in arguments.words}
    for name in "clicks_by_columns", "clicks_by_layers":
        models |= {f"{name}_{n}": (save_clicks, name, n) for n in arguments.features}
    print(f"{'':36}first answer s  ms a request   peak MB")
    for name, (save, *sizes) in models.items():
        if not any(find(folder := arguments.folder / name)):
            in_new_process(save, folder, *sizes)
        for label, x in compare(folder).items():
            figures = f"{x.first_answer:14.3f}{x.request * 1e3:14.4g}{x.megabytes:10.0f}"
            print(f"{name:24}{label:12}{figures}", flush=True)


if __name__ == "__main__":
    main()
