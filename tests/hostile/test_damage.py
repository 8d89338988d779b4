"""Whatever is done to a file, its reader gives a result or a headrace.Error."""

import json
import random

import pytest
from damage import TARGETS, mutated

import headrace

SLOW = {"saved_model": 15, "graph": 100, "edited_graph": 60}


@pytest.mark.filterwarnings("ignore")  # Pillow's, of odd files
@pytest.mark.parametrize("name", TARGETS)
def test_mutations(name):
    target, rng = TARGETS[name], random.Random(0)
    seeds = target.seeds()
    assert all(map(target.accepts, seeds))
    damaged = (
        mutated(rng.choice(seeds) or rng.randbytes(8), rng) for _ in range(SLOW.get(name, 300))
    )
    outcomes = list(map(target.accepts, damaged))
    assert not all(outcomes)


@pytest.mark.parametrize(
    "structure",
    [
        ["sparse"],
        ["none"],
        ["ragged", -1],
        ["ragged", 10**12],
        ["named", "N", ["a", "b"], [["tensor"]]],
        ["dict", [], [["tensor"]]],
    ],
    ids=str,
)
def test_a_pipeline_whose_structure_contradicts_its_graph(structure):
    manifest, graph = TARGETS["pipeline"].seeds()[0].split(b"|", 1)
    manifest = json.dumps(json.loads(manifest) | {"structure": structure})
    with pytest.raises(headrace.DataLossError):
        TARGETS["pipeline"].read(manifest.encode() + b"|" + graph)
