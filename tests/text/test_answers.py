"""Each use of TensorFlow Text gives the answers that were recorded from it."""

import functools

import numpy as np
import pytest

import headrace
from headrace.ir import spans

IN_ONE_PROGRAM = """normal_forms by_spaces_and_scripts by_patterns by_labels small_ops trimming bert
    wordpiece fast_wordpiece fast_normalizer keras_wordpiece unigram unigram_with_suffixes
    piece_pairs piece_words piece_characters fast_pieces"""
WITH_THE_HOST = "source_offsets by_patterns_of_re2 keras_byte_pairs best_three sampled"
REFUSED = "start id fast_id form pattern detokenizing"
NAMES = [
    *IN_ONE_PROGRAM.split(),
    *WITH_THE_HOST.split(),
    *(f"refused_{x}" for x in REFUSED.split()),
]


@pytest.fixture(scope="module")
def model(recorded):
    return functools.cache(lambda backend: headrace.load(recorded / "model", backend=backend))


def tensor(batch, key):
    has_bytes = f"{key}.bytes" in batch
    return spans.decode(batch[key], batch[f"{key}.bytes"]) if has_bytes else batch[key]


@pytest.mark.parametrize("name", [name for name in NAMES if name != "best_three"])
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_answers(recorded, model, backend, name):
    signature = model(backend).signatures[name]
    # TensorFlow Text refuses a missing start piece only in its first call.
    for path in sorted(recorded.glob("batch0.npz" if name == "refused_start" else "*.npz")):
        batch = np.load(path)
        x = tensor(batch, "x")
        if f"{name}/error" in batch:
            assert name.startswith("refused"), "the recording compares nothing"
            with pytest.raises(getattr(headrace, batch[f"{name}/error"].item())):
                signature(x=x)
            continue
        for key, got in signature(x=x).items():
            want = tensor(batch, f"{name}/{key}")
            np.testing.assert_array_equal(got, want, f"{key} in {path.name}", strict=True)


def alternatives(outputs):
    """The ids, starts and ends of each."""
    return list(zip(*(np.split(outputs[f"y{i}"], outputs[f"y{i + 1}"][1:-1]) for i in (0, 2, 4))))


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_the_best_three_differ_only_where_scores_tie(recorded, model, backend):
    """Releases of sentencepiece add the float32 scores up in different orders."""
    scores = np.load(recorded / "best_three_scores.npy")
    for batch in map(np.load, sorted(recorded.glob("*.npz"))):
        got = model(backend).signatures["best_three"](x=tensor(batch, "x"))
        want = {key: batch[f"best_three/{key}"] for key in got}
        for ours, theirs in zip(alternatives(got), alternatives(want), strict=True):
            if np.array_equal(ours[0], theirs[0]):
                np.testing.assert_array_equal(ours, theirs, strict=True)
                continue
            rounding = len(theirs[0]) * float(np.finfo(np.float32).eps)
            assert scores[ours[0]].sum() == pytest.approx(scores[theirs[0]].sum(), rel=rounding)


@pytest.mark.parametrize("name", IN_ONE_PROGRAM.split())
def test_it_needs_no_host(model, name):
    signature = model("native").signatures[name]
    signature(x=[b"some text"])
    assert not signature._log.on_host


@pytest.mark.parametrize("name", ["bert", "fast_wordpiece", "unigram", "source_offsets"])
def test_no_strings_give_no_tokens(model, name):
    assert model("native").signatures[name](x=np.empty(0, object))["y0"].size == 0


def test_every_signature_is_compared(model):
    assert sorted(model("reference").signatures) == sorted(NAMES)
