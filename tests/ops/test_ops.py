"""Runs every case in this folder against TensorFlow.

`HEADRACE_TEST_CASES=math,arrays` loads only cases_math.py and cases_arrays.py, and
`HEADRACE_TEST_MODES=host,reference` narrows the modes.
"""

import os
import runpy
from pathlib import Path

import pytest
from op_cases import check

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


@pytest.mark.skipif(len(CHOSEN) < len(FILES), reason="only some families are loaded")
def test_every_op_has_a_case():
    tested = {op for case in CASES for op in case.ops.split()}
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
TESTED_ELSEWHERE.add("TopK")  # TensorFlow cannot run it; see test_array_ops.py
TESTED_ELSEWHERE |= {"FFTND", "IFFTND", "RFFTND", "IRFFTND"}  # GPU only there; see test_flow.py
TESTED_ELSEWHERE.add("MutableDenseHashTable")  # broken there; see test_tables_and_files.py
