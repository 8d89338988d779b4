"""Runs each job that it reads in a child of its own, under caps on memory and CPU time.

A job is a line of JSON: a command's arguments, or ["call", model] for `load` and a call.
The answer is a line too: the child's status, which is 1 for a headrace.Error, and its stderr.
"""

import importlib
import json
import os
import resource
import sys
import tempfile
import traceback

import headrace
from headrace import cli

MEMORY, SECONDS = 4 << 30, 60
SHARED_MODULES = """cli.show cli.optimize cli.explain cli.compile aot.folder lower.region
runtime.scheduler graph.passes.functionalize backends.reference formats.saved_model.model_file
ops.arrays.creation ops.flow.control ops.maths.arithmetic ops.maths.reductions"""


def status_of(job):
    try:
        if job[0] == "call":
            headrace.load(job[1])(x=0.5)
        else:
            cli.main(job)
    except SystemExit as stop:
        return stop.code
    except headrace.Error as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 2 if isinstance(error, headrace.InternalError) else 1
    except BaseException:
        traceback.print_exc()
        return 2
    return 0


def run_capped(job, errors):
    for limit, amount in ("AS", MEMORY), ("CPU", SECONDS), ("CORE", 0):
        resource.setrlimit(getattr(resource, f"RLIMIT_{limit}"), (amount, amount))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(errors.fileno(), 2)
    status = status_of(job)
    sys.stderr.flush()
    os._exit(status)


for name in ["google.protobuf.text_format", *(f"headrace.{x}" for x in SHARED_MODULES.split())]:
    importlib.import_module(name)
for line in sys.stdin:
    with tempfile.TemporaryFile("w+") as errors:
        if not (child := os.fork()):
            run_capped(json.loads(line), errors)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        errors.seek(0)
        print(json.dumps([status, errors.read()]), flush=True)
