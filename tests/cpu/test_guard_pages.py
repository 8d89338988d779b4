"""Guard pages stop code that is one element off, whichever kind of buffer it leaves."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import headrace
from headrace.backends.cpu.guard_pages import GuardedBackend

EXAMPLE = Path(__file__).parents[2] / "examples" / "digits"

# Each run is a fork, in which the compiler misplaces the buffers of one kind by one element.
MISPLACING = """
import os, resource
import numpy as np
from arrays import normal
from native_programs import run
from headrace.backends.cpu.guard_pages import GuardedBackend
from headrace.backends.cpu.codegen.frame import Frame, KernelFrame
from headrace.backends.cpu.schedule import tile_and_fuse

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
tile_and_fuse._CACHE_BYTES, tile_and_fuse._ENOUGH_SLABS = 64, 2
ROWS, INPUT, WEIGHT, TEMPORARY, RESULT = 8, 8 * 21, 3, 8 * 23, 8 * 19
KINDS = {
    "none": lambda frame, x: False,
    "input": lambda frame, x: x.size == INPUT,
    "weight": lambda frame, x: x.size == WEIGHT,
    "temporary": lambda frame, x: x.size == TEMPORARY,
    "result": lambda frame, x: x.size == RESULT,
    "slab": lambda frame, x: x in frame.placed and x.dtype == np.float64,
}

def build(b, x, w):
    def corner(x, start, shape):
        return b.emit("slice", [x], starts=(0, start), shape=shape, steps=(1, 1))
    padded = b.emit("pad", [x, b.const(0, x.dtype)], low=(0, 1), high=(0, 1), interior=(0, 0))
    grown = b.exp(b.emit("convert", [x], dtype=np.dtype(np.float64)))
    both = corner(grown, 0, (ROWS, 19)) + corner(grown, 2, (ROWS, 19))
    narrow = b.emit("convert", [both], dtype=x.dtype)
    return [narrow, b.sum(padded * padded, [0], True), w * corner(x, 0, (1, WEIGHT))]

def call(side):
    run(build, [normal(ROWS, 21)], [normal(WEIGHT)], GuardedBackend(side, 1))

call("after")  # which loads the compiler once for all
for side, shift in ("after", 1), ("before", -1):
    for kind, is_chosen in KINDS.items():
        if not (child := os.fork()):
            right = Frame.pointer
            def wrong(frame, x):
                moved = shift * x.dtype.itemsize if is_chosen(frame, x.root) else 0
                return frame.f.at(right(frame, x), "i8", moved)
            Frame.pointer = wrong
            call(side)
            os._exit(0)
        print(side, kind, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.mark.posix
def test_one_element_out_of_bounds_faults():
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, "-c", MISPLACING],
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
        check=True,
    )
    lines = map(str.split, done.stdout.splitlines())
    statuses = {(side, kind): int(status) for side, kind, status in lines}
    assert len(statuses) == 12
    for (side, kind), status in statuses.items():
        expected = (0,) if kind == "none" else (-signal.SIGSEGV, -signal.SIGBUS)
        assert status in expected, (side, kind, done.stderr)


@pytest.mark.parametrize("side", ["after", "before"])
def test_a_model_gives_the_same_results_and_caches_nothing(side, cache_folder, monkeypatch):
    images, programs = np.load(EXAMPLE / "held_out.npz")["image"][:7], []
    compile_guarded = GuardedBackend.compile
    with monkeypatch.context() as patch:
        patch.setenv("HEADRACE_GUARD", side)
        patch.setattr(
            GuardedBackend, "compile", lambda b, p: programs.append(p) or compile_guarded(b, p)
        )
        guarded = headrace.load(EXAMPLE / "model", threads=1)(image=images)
    assert programs
    assert not list(cache_folder.iterdir())
    for name, plain in headrace.load(EXAMPLE / "model", threads=1)(image=images).items():
        np.testing.assert_array_equal(guarded[name], plain, strict=True)


def test_an_unknown_side_is_refused(monkeypatch):
    monkeypatch.setenv("HEADRACE_GUARD", "1")
    with pytest.raises(headrace.InvalidArgumentError, match="HEADRACE_GUARD"):
        headrace.load(EXAMPLE / "model")
