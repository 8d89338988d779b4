"""Decision forests give the answers that were recorded from TensorFlow's ops."""

import contextlib
import pickle
import random

import numpy as np
import pytest
from damage import mutated
from forest_graphs import RECORDED, Recording

import headrace
from headrace.errors import MODEL_ERRORS

NAMES = sorted(path.stem for path in RECORDED.glob("*.npz"))


def loaded(recording, folder, *targets, **options):
    model = headrace.load(recording.write(folder), **options)
    model.run([], {"path": str(folder)}, targets=list(targets))
    return model


@pytest.mark.parametrize("name", NAMES)
def test_predictions_and_leaves(name, tmp_path):
    recording = Recording(name)
    for backend in "reference", "native":
        model = loaded(recording, tmp_path, "load", "load_leaves", backend=backend)
        fetches = ["predict:0", "predict:1", "leaves:0"]
        predictions, labels, leaves = model.run(fetches, recording.inputs)
        np.testing.assert_allclose(predictions, recording.predictions, 1e-5, 1e-6, strict=True)
        np.testing.assert_array_equal(leaves, recording.leaves, strict=True)
        assert labels.tolist() == recording.labels


@pytest.mark.parametrize("name", ["boosted_binary", "random_oblique"])
def test_any_number_of_rows_stays_in_its_buffers(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HEADRACE_GUARD", "after")
    recording = Recording(name)
    model = loaded(recording, tmp_path, "load_named")
    for rows in [7], [*range(60)] * 9, [3, 3, 59]:
        [got] = model.run(["named:0"], recording.rows(rows))
        np.testing.assert_allclose(got, recording.predictions[rows], 1e-5, 1e-6)


@pytest.mark.parametrize("name", ["served", "examples"])
def test_a_saved_model_cold_warm_and_pickled(name):
    with np.load(RECORDED / name / "answers.npz") as archive:
        arrays = {
            key: np.frompyfunc(lambda text: text[:-1], 1, 1)(x) if x.dtype.kind == "S" else x
            for key, x in archive.items()
        }
    inputs = {k.removeprefix("input."): x for k, x in arrays.items() if k.startswith("input.")}
    for copy in lambda x: x, lambda x: x, lambda x: pickle.loads(pickle.dumps(x)):
        signature = copy(headrace.load(RECORDED / name)).signatures["serving_default"]
        for key, got in signature(**inputs).items():
            if got.dtype == object:
                np.testing.assert_array_equal(got, arrays[f"output.{key}"])
            else:
                np.testing.assert_allclose(got, arrays[f"output.{key}"], 1e-5)
        assert not signature._log.on_host


@pytest.mark.parametrize("name", ["boosted_binary", "random_oblique"])
def test_damaged_files_give_an_answer_or_an_error(name, tmp_path):
    recording, rng, answers = Recording(name), random.Random(0), 0
    sound, inputs = recording.files, recording.rows([0, 1])
    for _ in range(150):
        victim = rng.choice([key for key, content in sound.items() if content])
        recording.files = sound | {victim: mutated(sound[victim], rng)}
        with contextlib.suppress(*MODEL_ERRORS):
            loaded(recording, tmp_path, "load", backend="reference").run(["predict:0"], inputs)
            answers += 1
    assert 0 < answers < 150
