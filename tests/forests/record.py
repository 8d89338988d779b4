"""Trains the small forests in recorded/, on made-up rows, and records TensorFlow's answers.

It needs an environment of its own: pip install tensorflow==2.21.0 ydf ydf-tf==2.21.0.post1
Run it with tests/ on PYTHONPATH. With `--scale 10`, the forests and batches are that much larger.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import forest_graphs
import numpy as np
import tensorflow as tf
import ydf
import ydf_tf  # noqa: F401 - it registers the ops
from google.protobuf import text_format
from ydf import Semantic, Task

BOOSTED, RANDOM = ydf.GradientBoostedTreesLearner, ydf.RandomForestLearner
FEATURES = {
    **dict.fromkeys(["a", "b", "c"], Semantic.NUMERICAL),
    "binned": Semantic.DISCRETIZED_NUMERICAL,
    "flag": Semantic.BOOLEAN,
    **dict.fromkeys(["few", "many"], Semantic.CATEGORICAL),
    **dict.fromkeys(["tags", "words"], Semantic.CATEGORICAL_SET),
}
NUMBERS = ["a", "b", "c"]
REGRESSION = {"label": "score", "task": Task.REGRESSION}
RANKING = {"label": "count", "task": Task.RANKING, "ranking_group": "group"}
UPLIFT = {"uplift_treatment": "treated", "features": [*NUMBERS, "few"]}
OBLIQUE = {"split_axis": "SPARSE_OBLIQUE", "features": [*NUMBERS, "flag", "few"]}
LOCAL = {"missing_value_policy": "LOCAL_IMPUTATION", "features": [*NUMBERS, "flag", "few", "many"]}
DEEP = {"max_depth": 10, "min_examples": 2, "num_trees": 2}
FORESTS = {
    "boosted_binary": (BOOSTED, {"label": "binary"}),
    "boosted_logit": (BOOSTED, {"label": "binary", "apply_link_function": False}),
    "boosted_focal": (BOOSTED, {"label": "binary", "loss": "BINARY_FOCAL_LOSS"}),
    "boosted_classes": (BOOSTED, {"label": "kind", "num_trees": 2}),
    "boosted_logits": (BOOSTED, {"label": "kind", "num_trees": 2, "apply_link_function": False}),
    "boosted_regression": (BOOSTED, REGRESSION | {"max_depth": 7, "min_examples": 2}),
    "boosted_absolute": (BOOSTED, REGRESSION | {"loss": "MEAN_AVERAGE_ERROR", "features": NUMBERS}),
    "boosted_poisson": (BOOSTED, REGRESSION | {"label": "count", "loss": "POISSON"}),
    "boosted_ranking": (BOOSTED, RANKING),
    "boosted_ranking_xe": (BOOSTED, RANKING | {"loss": "XE_NDCG_MART"}),
    "boosted_dart": (BOOSTED, REGRESSION | {"forest_extraction": "DART"}),
    "boosted_deep": (BOOSTED, REGRESSION | DEEP),
    "boosted_oblique": (BOOSTED, OBLIQUE | {"label": "binary"}),
    "boosted_oblique_local": (BOOSTED, OBLIQUE | LOCAL | REGRESSION),
    "boosted_local": (BOOSTED, LOCAL | REGRESSION),
    "boosted_missing": (BOOSTED, LOCAL | {"label": "gap", "allow_na_conditions": True}),
    "boosted_sets_only": (BOOSTED, REGRESSION | {"features": ["tags", "words"]}),
    "random_votes": (RANDOM, {"label": "binary"}),
    "random_shares": (RANDOM, {"label": "binary", "winner_take_all": False}),
    "random_classes_votes": (RANDOM, {"label": "kind"}),
    "random_classes_shares": (RANDOM, {"label": "kind", "winner_take_all": False}),
    "random_regression": (RANDOM, REGRESSION | DEEP),
    "random_oblique": (RANDOM, OBLIQUE | REGRESSION | DEEP),
    "random_local": (RANDOM, LOCAL | {"label": "binary"}),
    "random_stumps": (RANDOM, REGRESSION | {"max_depth": 1}),
    "random_uplift": (RANDOM, UPLIFT | {"label": "binary", "task": Task.CATEGORICAL_UPLIFT}),
    "random_uplift_number": (RANDOM, UPLIFT | {"label": "score", "task": Task.NUMERICAL_UPLIFT}),
    "cart": (ydf.CartLearner, {"label": "kind"}),
    "isolation": (ydf.IsolationForestLearner, {"features": [*NUMBERS, "flag", "few"]}),
}
EXPORTS = {
    "served": {"servo_api": True},
    "examples": {"feed_example_proto": True},
}


def table(rows, seed=0):
    """Numbers are halves, so that the thresholds between them can be hit exactly."""
    random = np.random.default_rng(seed)
    a, b, c, binned = x = np.round(random.normal(size=(4, rows)) * 2).astype(np.float32) / 2
    flag, treated = random.random((2, rows)) < 0.5
    few, many = random.integers(5, size=rows), random.integers(40, size=rows)
    tags, words = (
        [random.choice(count, random.integers(most), replace=False) for _ in range(rows)]
        for count, most in [(6, 3), (50, 6)]
    )
    score = a * b + c / 2 + binned + flag + np.cos(few * 2) + np.sin(many) + treated * (a > 0)
    score += [2 * (0 in x) + 2 * (y < 8).any() for x, y in zip(tags, words)]
    x[random.random(x.shape) < 0.1] = np.nan
    names = {"few": few.astype(str), "many": many.astype(str)}
    names["few"][random.random(rows) < 0.1] = ""
    return {
        **dict(zip([*NUMBERS, "binned"], x)),
        **names,
        "flag": flag,
        "tags": [[f"t{i}" for i in x] for x in tags],
        "words": [[f"w{i}" for i in x] for x in words],
        "score": score.astype(np.float32),
        "binary": (score > 1.5).astype(int),
        "gap": (np.isnan(a) | (names["few"] == "") | (score > 4)).astype(int),
        "kind": np.array(["low", "middle", "high"])[np.digitize(score, [0.5, 2.5])],
        "count": np.clip(score.round(), 0, 4).astype(np.float32),
        "group": np.arange(rows) // 8,
        "treated": treated.astype(int),
    }


def trained(learner, options, scale):
    options = {"num_trees": 4, "max_depth": 5, "features": FEATURES} | options
    options["features"] = [(name, FEATURES[name]) for name in options["features"]]
    options["num_trees"] *= scale
    if learner is BOOSTED:
        options |= {"early_stopping": "NONE", "validation_ratio": 0.0}
    elif learner is ydf.CartLearner:
        del options["num_trees"]
    model = learner(**options, pure_serving_model=True).train(table(600 * scale), verbose=0)
    model.set_metadata(ydf.ModelMetadata(owner="", created_date=0, uid=0))
    return model


def op_inputs(model, rows):
    """With missing values, thresholds, infinities, subnormals and categories out of range."""
    random = np.random.default_rng(1)

    def sizes(*kinds):
        columns = model.data_spec().columns
        features = (x for x in model.input_features() if x.semantic in kinds)
        return [columns[x.column_idx].categorical.number_of_unique_values for x in features]

    def matrix(columns, dtype):
        return np.array(columns, dtype).T if columns else np.zeros((0, 0), dtype)

    def members(size):
        chosen = np.unique(random.integers(size, size=random.integers(5)))
        return [[-1], [size + 3], [-5]][random.integers(3)] if random.random() < 0.2 else chosen

    pool = [*np.arange(-2.5, 2.75, 0.25), *[np.nan] * 3, np.inf, -np.inf, -0.0, -1e-40]
    numbers = sizes(Semantic.NUMERICAL, Semantic.DISCRETIZED_NUMERICAL)
    booleans = [random.choice([0, 1, np.nan], rows) for _ in sizes(Semantic.BOOLEAN)]
    categories = [random.integers(-2, n + 1, rows) for n in sizes(Semantic.CATEGORICAL)]
    set_sizes = sizes(Semantic.CATEGORICAL_SET)
    sets = [members(size) for size in set_sizes * rows]
    return {
        "numbers": matrix([random.choice(pool, rows) for _ in numbers], np.float32),
        "booleans": matrix(booleans, np.float32),
        "categories": matrix(categories, np.int32),
        "members": np.concatenate([[], *sets]).astype(np.int32),
        "set_starts": np.cumsum([0, *map(len, sets)]),
        "row_starts": np.arange(rows + 1) * len(set_sizes),
    }


def record_ops(path, learner, options, scale):
    model = trained(learner, options, scale)
    has_classes = model.task() == Task.CLASSIFICATION
    width = len(model.label_classes()) if has_classes else 1
    width = 1 if width == 2 and not options.get("apply_link_function", True) else width
    inputs = op_inputs(model, 60 * scale)
    with tempfile.TemporaryDirectory() as folder, tf.compat.v1.Session(graph=tf.Graph()) as session:
        model.save(folder)
        graph = text_format.Parse(forest_graphs.graph(width), tf.compat.v1.GraphDef())
        tf.import_graph_def(graph, name="")
        session.run(["load", "load_leaves"], {"path:0": folder})
        feeds = {f"{name}:0": x for name, x in inputs.items()}
        predictions, labels, leaves = session.run(["predict:0", "predict:1", "leaves:0"], feeds)
        files = {x.name: np.fromfile(x, np.uint8) for x in Path(folder).iterdir()}
    answers = {"predictions": predictions, "labels": labels.astype("S"), "leaves": leaves}
    np.savez_compressed(path, **inputs, **answers, **files)


def as_examples(rows):
    def feature(x):
        if isinstance(x, bytes):
            return {"bytes_list": {"value": [x]}}
        return {"float_list": {"value": [x]}}

    examples = (
        tf.train.Example(features={"feature": {k: feature(x) for k, x in zip(rows, row) if x == x}})
        for row in zip(*rows.values())
    )
    return np.array([x.SerializeToString(deterministic=True) for x in examples], object)


def record_export(folder, options):
    """A whole SavedModel, with its tables from words to categories."""
    names = [*NUMBERS, "few", "many"]
    model = trained(BOOSTED, {"label": "kind", "num_trees": 2, "features": names}, 1)
    shutil.rmtree(folder, ignore_errors=True)
    model.to_tensorflow_saved_model(str(folder), mode="tf", **options)
    (folder / "fingerprint.pb").unlink()
    rows = {k: x for k, x in table(20, seed=2).items() if k in names}
    rows |= {k: rows[k].astype("S").astype(object) for k in ("few", "many")}
    rows["many"][3] = b"never seen"
    inputs = {"inputs": as_examples(rows)} if options.get("feed_example_proto") else rows
    loaded = tf.saved_model.load(str(folder))
    outputs = loaded.signatures["serving_default"](**{k: tf.constant(x) for k, x in inputs.items()})
    arrays = {f"input.{k}": x for k, x in inputs.items()}
    arrays |= {f"output.{k}": x.numpy() for k, x in outputs.items()}
    # NumPy drops the zeros at the end of a string.
    arrays = {k: (x + b".").astype("S") if x.dtype == object else x for k, x in arrays.items()}
    np.savez_compressed(folder / "answers.npz", **arrays)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=forest_graphs.RECORDED)
    parser.add_argument("--scale", type=int, default=1)
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    for name, (learner, options) in FORESTS.items():
        record_ops(arguments.folder / f"{name}.npz", learner, options, arguments.scale)
    for name, options in EXPORTS.items():
        record_export(arguments.folder / name, options)


if __name__ == "__main__":
    main()
