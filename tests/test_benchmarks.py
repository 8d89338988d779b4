import dataclasses
import importlib
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    return importlib.import_module


def test_only_right_answers_get_a_time(script, tmp_path, cache_folder):
    script("make_workloads").save(tmp_path, "ranker")
    assert script("race").race(tmp_path, ["headrace"], rounds=1)["headrace"]["seconds"] > 0
    assert script("race").race(tmp_path, ["headrace"], 1, warm=True)["headrace"]["seconds"] > 0
    workload = script("workloads").Workload.read(tmp_path)
    dataclasses.replace(workload, expected=workload.expected * np.float32(1.01)).write()
    result = script("race").race(tmp_path, ["headrace"], rounds=1)["headrace"]
    assert (result["failed"], "seconds" in result) == ("wrong", False)
    assert not any(cache_folder.iterdir())  # it has a cache of its own


def test_symbolic_times_one_program_of_each_kind(script, tmp_path):
    script("make_workloads").save(tmp_path, "mlp", {"x": [None, 32]})
    workload = script("workloads").Workload.read(tmp_path)
    for is_symbolic in (False, True):
        [program] = script("symbolic").compiled(workload, 1, is_symbolic=is_symbolic).compilations
        assert bool(program.symbols) == is_symbolic


def test_a_stream_of_requests_is_replayed_and_checked(script, tmp_path):
    script("scaling").save_vocabulary(tmp_path, 1000)
    result = script("traffic").replay(tmp_path, rounds=1)
    assert min(result["headrace"], result["tensorflow"], result["warm_up"]) > 0
    starts = [script("scaling").start(tmp_path, engine) for engine in ("headrace", "tensorflow")]
    got, expected = (start.answers for start in starts)
    script("streams").require_same(tmp_path, got, expected)
    got[4]["ids"][7] += 1
    with pytest.raises(ValueError, match="request 4: ids is wrong: 1 of"):
        script("streams").require_same(tmp_path, got, expected)
