"""Runs every case in this folder against TensorFlow.

`HEADRACE_TEST_CASES=math,arrays` loads only cases_math.py and cases_arrays.py, and
`HEADRACE_TEST_MODES=host,reference` narrows the modes.
"""

import os
import re
import runpy
from pathlib import Path

import pytest
from op_cases import check, check_wild_indices, check_wrong_inputs

from headrace.graph import op_table
from headrace.ops.registry import definitions

FILES = {
    path.stem.removeprefix("cases_"): path
    for path in sorted(Path(__file__).parent.glob("cases_*.py"))
}
CHOSEN = os.environ.get("HEADRACE_TEST_CASES", ",".join(FILES)).split(",")
CASES = [case for family in CHOSEN for case in runpy.run_path(str(FILES[family]))["CASES"]]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_tensorflow(case, tmp_path_factory):
    check(case, tmp_path_factory.getbasetemp().parent.parent)


# The first valid case of each op that is tested on its own.
SINGLE = [case for case in CASES if not (case.known_rank or case.error or " " in case.ops)]
FIRST = {case.ops: case for case in reversed(SINGLE)}
WRONG_INPUTS = int(os.environ.get("HEADRACE_WRONG_INPUTS", "12"))


@pytest.mark.parametrize("op", sorted(FIRST))
def test_wrong_inputs_are_refused_on_purpose(op, tmp_path_factory):
    check_wrong_inputs(FIRST[op], tmp_path_factory.getbasetemp().parent.parent, WRONG_INPUTS)


SPARSE = re.compile("Sparse|Ragged|Segment|SetSize|SetOperation|EditDistance|Dynamic[PS][at]")


@pytest.mark.parametrize("op", sorted(filter(SPARSE.search, FIRST)))
def test_malformed_sparse_tensors_stay_in_their_buffers(op, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("HEADRACE_GUARD", "after")
    check_wild_indices(FIRST[op], tmp_path_factory.getbasetemp().parent.parent, 40)


@pytest.mark.skipif(len(CHOSEN) < len(FILES), reason="only some families are loaded")
def test_every_op_has_a_case():
    tested = {op for case in CASES for op in case.ops.split()}
    # TensorFlow alone cannot run a library's ops, so their tests hold recorded answers.
    tested |= {op for rows in op_table.libraries().values() for op in rows}
    assert sorted(definitions().keys() - tested - TESTED_ELSEWHERE) == []


# They write or read checkpoints, which tests/runtime/test_state.py sets up.
TESTED_ELSEWHERE = {
    "MergeV2Checkpoints",
    "Restore",
    "RestoreSlice",
    "RestoreV2",
    "Save",
    "SaveSlices",
    "SaveV2",
}
TESTED_ELSEWHERE |= {"_EmbeddingBags", "_WithRepeats"}  # see runtime/test_embeddings.py
TESTED_ELSEWHERE.add("TopK")  # TensorFlow cannot run it; see test_array_ops.py
TESTED_ELSEWHERE |= {"FFTND", "IFFTND", "RFFTND", "IRFFTND"}  # GPU only there; see test_flow.py
TESTED_ELSEWHERE.add("MutableDenseHashTable")  # broken there; see test_tables_and_files.py
# These are in tests/data/test_stages.py.
TESTED_ELSEWHERE |= set(
    """CSVDataset CSVDatasetV2 DenseToSparseBatchDataset DirectedInterleaveDataset GeneratorDataset
    ExperimentalGroupByReducerDataset FixedLengthRecordDataset FixedLengthRecordDatasetV2
    GroupByReducerDataset GroupByWindowDataset LoadDataset ParseExampleDataset ParseExampleDatasetV2
    RandomDataset RandomDatasetV2 RebatchDatasetV2 SnapshotDatasetV2 SparseTensorSliceDataset
    SqlDataset UniqueDataset _LivePython _StoredVariants""".split()  # noqa: SIM905
)
