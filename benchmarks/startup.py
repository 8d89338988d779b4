"""Time a start with an empty cache and with a full one, each in a process of its own.

Give it folders of workloads. With --growth it saves chains of layers there instead, which needs
TensorFlow, and shows how a cold start grows at ten times the layers.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from workloads import Workload, find

CHAINS = ("dense", "convolutions", "attention", "training", "host")
_INPUT_SHAPE = (2, 8, 8, 16)


def _start(folder: Path) -> None:
    """Prints the seconds that each phase took, on the clock and on the processor."""
    workload = Workload.read(folder) if any(find(folder)) else None
    inputs = workload.inputs if workload else {"x": np.ones(_INPUT_SHAPE, np.float32)}
    marks = [(time.perf_counter(), time.process_time())]
    from headrace import load

    marks.append((time.perf_counter(), time.process_time()))
    model = load(workload.model if workload else folder)
    marks.append((time.perf_counter(), time.process_time()))
    result = model(**inputs)["out"]
    marks.append((time.perf_counter(), time.process_time()))
    if workload and (why := workload.difference(result)):
        raise SystemExit(f"{folder.name} gave a wrong answer: {why}")
    print(json.dumps(np.diff(marks, axis=0).T.tolist()))


def phases(folder: Path, cache: str, *, on_processor: bool) -> list[float]:
    """Importing headrace, loading the model, and its first call."""
    command = [sys.executable, __file__, "--child", str(folder)]
    environment = os.environ | {"HEADRACE_CACHE": cache}
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(printed)[on_processor]


def cold_and_warm(folder: Path, *, on_processor: bool) -> str:
    with tempfile.TemporaryDirectory() as cache:
        cold, *warm = (phases(folder, cache, on_processor=on_processor) for _ in range(4))
    cells = (f"{x:6.3f}" for each in (cold, min(warm, key=sum)) for x in (*each, sum(each)))
    return f"{folder.name:20} {' '.join(cells)}"


def save_chain(folder: Path, kind: str, layers: int) -> None:
    import tensorflow as tf

    width = _INPUT_SHAPE[-1]
    shape = (3, 3, width, width) if kind == "convolutions" else (width, width)
    module = tf.Module()
    module.weights = [tf.Variable(tf.random.normal(shape, stddev=0.05)) for _ in range(layers)]

    def layer(x: tf.Tensor, weight: tf.Variable) -> tf.Tensor:
        if kind == "convolutions":
            return x + tf.nn.relu(tf.nn.conv2d(x, weight, 1, "SAME"))
        if kind == "attention":
            x -= tf.reduce_mean(x, -1, keepdims=True)
            return x + tf.nn.softmax(tf.matmul(x @ weight, x, transpose_b=True)) @ x
        if kind == "host":
            x = tf.strings.to_number(tf.strings.as_string(x))
        return tf.tanh(x @ weight)

    @tf.function(input_signature=[tf.TensorSpec(_INPUT_SHAPE)], autograph=False)
    def serve(x: tf.Tensor) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            for weight in module.weights:
                x = layer(x, weight)
        if kind == "training":
            for weight, gradient in zip(module.weights, tape.gradient(x, list(module.weights))):
                weight.assign_sub(0.01 * gradient)
        return {"out": x}

    tf.saved_model.save(module, str(folder), signatures=serve)


def growth(root: Path, kind: str, layers: int, *, on_processor: bool) -> str:
    """What one layer takes is the fixed cost, mostly of imports, and is left out of the ratio."""
    seconds = []
    for count in (1, layers, 10 * layers):
        if not (folder := root / f"{kind}_{count}").exists():
            save_chain(folder, kind, count)
        runs = []
        for _ in range(1 if count > layers else 3):  # noise matters most in the short ones
            with tempfile.TemporaryDirectory() as cache:
                runs.append(sum(phases(folder, cache, on_processor=on_processor)))
        seconds.append(min(runs))
    fixed, few, many = seconds
    ratio = (many - fixed) / (few - fixed) * (layers - 1) / (10 * layers - 1)
    return f"{kind:14} {fixed:7.2f} {few:7.2f} {many:7.2f} {ratio:9.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--growth", type=int, metavar="LAYERS")
    parser.add_argument("--only", choices=CHAINS)
    parser.add_argument("--processor", action="store_true", help="for a busy machine")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    first, layers, clock = arguments.folders[0], arguments.growth, arguments.processor
    if arguments.child:
        _start(first)
    elif layers:
        print(f"{'layers':14} {1:7} {layers:7} {10 * layers:7} cost of a layer")
        for kind in [arguments.only] if arguments.only else CHAINS:
            print(growth(first, kind, layers, on_processor=clock), flush=True)
    else:
        print(f"{'seconds':20} {'cold':27} warm\n{'':20}" + " import   load   call  total" * 2)
        for folder in (each for root in arguments.folders for each in find(root)):
            print(cold_and_warm(folder, on_processor=clock), flush=True)


if __name__ == "__main__":
    main()
