"""Holds headrace against TensorFlow on JAX's own tests of its primitives.

    python scripts/jax_harnesses.py record FOLDER    # needs JAX and TensorFlow; it can be resumed
    python scripts/jax_harnesses.py check FOLDER [--backend reference] [--match REGEX] [--every N]

Each harness is exported with jax2tf. Where TensorFlow cannot run it, JAX's answer is kept instead,
and counted apart. `check` unpickles the folder, so give it only one that you recorded.
"""

from __future__ import annotations

import argparse
import pickle
import random
import re
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

import headrace
from headrace import dtypes

# Of an element, and of the usual size of its neighbours.
TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 2e-5, "float64": 1e-11}


def answered(harness: Any) -> dict[str, Any]:
    import jax
    import tensorflow as tf
    from jax.experimental import jax2tf

    v1 = tf.compat.v1
    inputs = [np.asarray(x) for x in harness.dyn_args_maker(np.random.RandomState(0))]
    with tf.Graph().as_default() as graph:
        feeds = [v1.placeholder(x.dtype, x.shape, f"x{i}") for i, x in enumerate(inputs)]
        results = tf.nest.flatten(jax2tf.convert(harness.dyn_fun, with_gradient=False)(*feeds))
        fetches = [tf.identity(y, f"y{i}") for i, y in enumerate(results)]
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    try:
        with v1.Session(graph=graph, config=config) as session:
            oracle, outputs = "tensorflow", session.run(fetches, dict(zip(feeds, inputs)))
    except tf.errors.OpError:
        oracle, outputs = "jax", jax.tree.leaves(jax.jit(harness.dyn_fun)(*inputs))
    return {
        "graph": graph.as_graph_def().SerializeToString(),
        "inputs": inputs,
        "outputs": [np.asarray(y) for y in outputs],
        "oracle": oracle,
    }


def record(folder: Path) -> None:
    import jax
    from jax._src.internal_test_util import test_harnesses

    folder.mkdir(parents=True, exist_ok=True)
    harnesses = [x for x in test_harnesses.all_harnesses if x.filter("cpu")]
    random.Random(0).shuffle(harnesses)  # so that any part of the files is a fair sample
    for number, harness in enumerate(harnesses):
        if (path := folder / f"{number:05}.pickle").exists():
            continue
        case = {"name": harness.fullname, "group": harness.group_name, "oracle": None}
        path.write_bytes(pickle.dumps(case))  # so that the next run skips one that crashes
        try:
            path.write_bytes(pickle.dumps(case | answered(harness)))
        except Exception as error:
            print(f"{harness.fullname} does not export: {error!s:.200}")
        if number % 200 == 0:
            jax.clear_caches()


def difference(got: Any, want: Any) -> str | None:
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{got.dtype}{got.shape} for {want.dtype}{want.shape}"
    if (tolerance := TOLERANCES.get(dtypes.real_part(want.dtype).name)) is None:
        wrong = got != want
    else:
        got, want = got.astype(np.complex128), want.astype(np.complex128)
        finite = np.abs(want[np.isfinite(want)])
        usual = np.median(finite) if finite.size else 0
        wrong = ~np.isclose(got, want, tolerance, tolerance * usual + 1e-37, equal_nan=True)
    return f"{got[wrong][:3]} for {want[wrong][:3]}" if wrong.any() else None


def outcome(case: dict[str, Any], backend: str, scratch: Path) -> tuple[str, str]:
    scratch.write_bytes(case["graph"])
    feeds = {f"x{i}:0": x for i, x in enumerate(case["inputs"])}
    try:
        with headrace.load(scratch, backend=backend) as model:
            got = model.run([f"y{i}:0" for i in range(len(case["outputs"]))], feeds)
    except headrace.Error as error:
        return "refused" if type(error) is headrace.UnimplementedError else "failed", str(error)
    found = [x for x in map(difference, got, case["outputs"]) if x]
    return ("differs", found[0]) if found else ("agrees", "")


def check(folder: Path, backend: str, match: str, every: int) -> None:
    counts: Counter[tuple[str, ...]] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for path in sorted(folder.glob("*.pickle"))[::every]:
            case = pickle.loads(path.read_bytes())
            if case["oracle"] and re.search(match, case["name"]):
                verdict, detail = outcome(case, backend, Path(scratch, "graph.pb"))
                counts[case["oracle"], verdict, case["group"] if detail else ""] += 1
                if detail:
                    print(
                        path.stem, case["oracle"], verdict, case["name"][:150], detail, flush=True
                    )
    for key, count in sorted(counts.items()):
        print(f"{count:6}", *key)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=["record", "check"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--backend", default="native")
    parser.add_argument("--match", default="")
    parser.add_argument("--every", type=int, default=1)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    if arguments.command == "record":
        record(arguments.folder)
    else:
        check(arguments.folder, arguments.backend, arguments.match, arguments.every)


if __name__ == "__main__":
    main()
