"""Times BERT's preprocessing, as TF Hub's models do it, against TensorFlow Text.

It needs an environment of its own: pip install . tensorflow==2.21.0 tensorflow-text huggingface-hub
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

_VOCABULARY = "sentence-transformers/all-MiniLM-L6-v2", "vocab.txt"  # that of uncased BERT
_LENGTH, _ROUNDS = 128, 3
_OUTPUTS = "input_word_ids", "input_mask", "input_type_ids"


def vocabulary() -> list[str]:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(*_VOCABULARY)).read_text("utf-8").splitlines()


def sentences(words: list[str], count: int, seed: int) -> np.ndarray:
    """Common words are the likeliest. Some are capitalised, accented, joined or punctuated."""
    random = np.random.default_rng(seed)
    forms = ["{0}"] * 12 + ["{1}", "{0},", "{0}.", "{0}é", "{0}{0}"]

    def word() -> str:
        chosen = words[int(len(words) ** random.random()) - 1]
        return random.choice(forms).format(chosen, chosen.capitalize())

    lengths = random.integers(5, 60, count)
    return np.array([" ".join(word() for _ in range(n)).encode() for n in lengths], object)


def save(folder: Path) -> None:
    import tensorflow as tf
    import tensorflow_text as text

    pieces, root = vocabulary(), tf.Module()
    entries = tf.lookup.KeyValueTensorInitializer(pieces, tf.range(len(pieces), dtype=tf.int64))
    root.table = tf.lookup.StaticVocabularyTable(entries, 1)
    tokenizer = text.BertTokenizer(root.table, lower_case=True)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def preprocess(sentences: Any) -> dict[str, Any]:
        tokens = tf.cast(tokenizer.tokenize(sentences).merge_dims(1, 2), tf.int32)
        trimmed = text.RoundRobinTrimmer(_LENGTH - 2).trim([tokens])
        ids, types = text.combine_segments(trimmed, pieces.index("[CLS]"), pieces.index("[SEP]"))
        padded = *text.pad_model_inputs(ids, _LENGTH), text.pad_model_inputs(types, _LENGTH)[0]
        return dict(zip(_OUTPUTS, padded))

    tf.saved_model.save(root, str(folder), preprocess)


def tensorflow(folder: Path) -> Callable[[np.ndarray], Any]:
    """Through a session's callable, as TensorFlow Serving runs it."""
    import tensorflow.compat.v1 as tf
    import tensorflow_text  # noqa: F401 - it registers the ops
    from tensorflow.core.protobuf.config_pb2 import CallableOptions

    session = tf.Session(graph=tf.Graph())
    with session.graph.as_default():
        served = tf.saved_model.load(session, ["serve"], str(folder)).signature_def
    inputs, outputs = served["serving_default"].inputs, served["serving_default"].outputs
    fetches = [outputs[key].name for key in _OUTPUTS]
    wanted = CallableOptions(feed=[inputs["sentences"].name], fetch=fetches)
    return session._make_callable_from_options(wanted)


def race(folder: Path) -> None:
    model, theirs = headrace.load(folder), tensorflow(folder)
    engines = theirs, lambda rows: model(sentences=rows)
    words = [word for word in vocabulary()[1996:] if word.isalpha()]  # by frequency, from "the"
    for count in 1, 32, 256:
        requests = [sentences(words, count, seed) for seed in range(max(4, 256 // count))]
        for rows in requests:
            got = model(sentences=rows)
            np.testing.assert_equal([got[key] for key in _OUTPUTS], theirs(rows))
        rounds = [[_seconds(engine, requests) for engine in engines] for _ in range(_ROUNDS)]
        slow, fast = map(statistics.median, zip(*rounds))
        times = f"TensorFlow {slow * 1e6:7.0f} µs   headrace {fast * 1e6:7.0f} µs"
        print(f"{count:4} sentences   {times}   {slow / fast:5.1f}x", flush=True)


def _seconds(engine: Callable[[np.ndarray], Any], requests: list[np.ndarray]) -> float:
    return timed_round(lambda: [*map(engine, requests)])[0] / len(requests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the model is saved here unless it is there")
    if not (folder := parser.parse_args().folder).exists():
        in_new_process(save, folder)
    race(folder)


if __name__ == "__main__":
    main()
