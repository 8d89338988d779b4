"""A handle's memory, and the functions that open it, close it and find its variables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from headrace.backends.native.llvm.assembler import Function, Reg
from headrace.backends.native.llvm.convention import Context
from headrace.backends.native.llvm.pool import PARALLEL, STOP, WORKER, Pool, Share
from headrace.backends.native.plan.arena import ALIGNMENT
from headrace.backends.native.ship.c_function import (
    NULL,
    BaselineModule,
    CFunction,
    field,
    get,
    is_null,
    process,
    put,
)
from headrace.backends.native.ship.cpu import emit_cpu_test
from headrace.backends.native.ship.interface import State, Status
from headrace.backends.native.ship.weights_file import Seal, emit_loading, release_weights
from headrace.backends.native.threads import MAX_THREADS

POOL_SCOPE = "pool"
"""What the private names of the pool's code start with."""

_POOL_BYTES = Pool.SHARES + MAX_THREADS * Share.SIZE
_POOL_ALIGNMENT = Share.SIZE
_AFFINITY_WORDS = 128


class Handle(IntEnum):
    """Its 8-byte fields. An area takes two: its address and its capacity."""

    WEIGHTS = 0
    PROCESS = 1  # the one in which the workers run
    THREADS = 2  # the workers and the caller
    IS_BUSY = 3
    TURN = 5  # which area the next outputs go to
    ARENA = 6
    OUTPUTS = 8  # two areas, so that the outputs of one run can be the inputs of the next
    SEEDED_IN = 12  # the process that drew the seeds
    VARIABLES = 13  # its own copy of the start of the weights, where they lie
    WORKERS = 14
    CONTEXT = WORKERS + MAX_THREADS


@dataclass
class Layout:
    """After the context come the programs' tables of weights."""

    details: int
    weight_offsets: Sequence[int]
    states: Mapping[State, int]
    """Their offsets in the weights file."""
    is_parallel: bool

    @property
    def tables(self) -> int:
        return Handle.CONTEXT + Context.DETAILS + 2 * self.details


def emit_handle(module: BaselineModule, name: str, layout: Layout, seal: Seal) -> None:
    module.export(f"{name}_close", _close(module))
    module.export(f"{name}_variable", _variable(module, layout.states))
    fill = module.add("fill", _fill(module, layout, seal))
    f = CFunction(module, ["ptr", "i32", "ptr"])
    path, threads, result, error = f.parameters
    f.fail_if(is_null(result), Status.INVALID_ARGUMENT, "the place for the handle is NULL")
    put(result, 0, 0)
    f.fail_if(is_null(path), Status.INVALID_ARGUMENT, "the path of the weights is NULL")
    f.fail_if(threads < 0, Status.INVALID_ARGUMENT, "threads is %d, below zero", threads)
    f.leave_if_failed(f.call_own(emit_cpu_test(module), error))
    count = f.const(layout.tables + len(layout.weight_offsets))
    handle = f.call("calloc", "ptr", [count, "i64 8"])
    f.fail_if(is_null(handle), Status.RESOURCE_EXHAUSTED, "out of memory")
    status = f.call_own(fill, handle, path, f.cast("sext", threads, "i64"), error)
    with f.when(f.compare("ne", status, 0)):
        f.do(f"call void @{name}_close({handle})")
        f.leave(status)
    put(result, 0, handle)
    module.export(f"{name}_open", f.finish())


def _fill(module: BaselineModule, layout: Layout, seal: Seal) -> Function:
    f = CFunction(module, ["ptr", "ptr", "i64"])
    handle, path, threads, error = f.parameters
    loading = emit_loading(module, seal)
    f.leave_if_failed(f.call_own(loading, path, field(handle, Handle.WEIGHTS), error))
    count = len(layout.weight_offsets)
    listed = ", ".join(f"i64 {offset}" for offset in layout.weight_offsets)
    offsets = Reg(f, module.constant("i64", count, f"[{listed}]"), "ptr")
    with f.loop(0, count) as each:
        weight = f.at(get(handle, Handle.WEIGHTS, "ptr"), "i8", get(offsets, each.index))
        put(handle, each.index + layout.tables, weight)
    end = max((offset + state.initial.nbytes for state, offset in layout.states.items()), default=1)
    size = f.const(end + -end % ALIGNMENT)
    variables = f.call("aligned_alloc", "ptr", [f.const(ALIGNMENT), size])
    f.fail_if(is_null(variables), Status.RESOURCE_EXHAUSTED, "out of memory")
    f.call("memcpy", "ptr", [variables, get(handle, Handle.WEIGHTS, "ptr"), size])
    put(handle, Handle.VARIABLES, variables)
    put(handle, Handle.THREADS, 1)
    if layout.is_parallel:
        wanted = f.select(threads > 0, threads, _usable_cores(f))
        _start_workers(f, handle, f.intrinsic("smin", wanted, MAX_THREADS))
    return f.finish()


def draw_seeds(f: CFunction, handle: Reg, layout: Layout) -> None:
    """Once in each process, so that a forked child has random numbers of its own."""
    if not (seeds := {state: at for state, at in layout.states.items() if state.is_seed}):
        return
    with f.when(f.compare("ne", get(handle, Handle.SEEDED_IN), process(f))):
        for state, offset in seeds.items():
            seed = f.at(get(handle, Handle.VARIABLES, "ptr"), "i8", offset)
            failed = f.call("getentropy", "i32", [seed, f.const(state.initial.nbytes)]) < 0
            f.fail_if(failed, Status.FAILED_PRECONDITION, "the system gives no random seed")
        put(handle, Handle.SEEDED_IN, process(f))


def _usable_cores(f: CFunction) -> Reg:
    mask = f.alloca("i64", _AFFINITY_WORDS)
    failed = f.call("sched_getaffinity", "i32", ["i32 0", f.const(8 * _AFFINITY_WORDS), mask])
    with f.loop(0, f.select(failed < 0, 0, _AFFINITY_WORDS), 1, [f.const(0)]) as each:
        each.values = [each.values[0] + f.intrinsic("ctpop", get(mask, each.index))]
    return each.values[0]


def _start_workers(f: CFunction, handle: Reg, threads: Reg) -> None:
    pool = f.call("aligned_alloc", "ptr", [f.const(_POOL_ALIGNMENT), f.const(_POOL_BYTES)])
    f.fail_if(is_null(pool), Status.RESOURCE_EXHAUSTED, "out of memory")
    f.call("memset", "ptr", [pool, "i32 0", f.const(_POOL_BYTES)])
    f.call("pthread_mutex_init", "i32", [f.at(pool, "i8", int(Pool.MUTEX)), NULL])
    f.call("pthread_cond_init", "i32", [f.at(pool, "i8", int(Pool.CONDITION)), NULL])
    put(handle, Handle.CONTEXT + Context.POOL, pool)
    put(handle, Handle.CONTEXT + Context.PARALLEL, Reg(f, f"@{POOL_SCOPE}.{PARALLEL}", "ptr"))
    put(handle, Handle.PROCESS, process(f))
    with f.loop(1, threads) as each:
        share = f.at(pool, "i8", each.index * int(Share.SIZE) + int(Pool.SHARES))
        put(share, Share.POOL // 8, pool)
        put(share, Share.NUMBER // 8, each.index)
        worker = field(handle, each.index + int(Handle.WORKERS))
        start = f"ptr @{POOL_SCOPE}.{WORKER}"
        refusal = f.call("pthread_create", "i32", [worker, NULL, start, share])
        with f.when(f.compare("ne", refusal, 0)):
            f.leave(Status.OK)  # the threads so far do the work
        put(handle, Handle.THREADS, each.index + 1)


def _close(module: BaselineModule) -> Function:
    f = Function(module, ["ptr"])
    [handle] = f.parameters
    with f.when(~is_null(handle)):
        pool = get(handle, Handle.CONTEXT + Context.POOL, "ptr")
        # A forked child has none of the workers.
        with f.when(f.compare("eq", get(handle, Handle.PROCESS), process(f))):
            f.do(f"call void @{POOL_SCOPE}.{STOP}({pool})")
            with f.loop(1, get(handle, Handle.THREADS)) as each:
                f.call("pthread_join", "i32", [get(handle, each.index + int(Handle.WORKERS)), NULL])
        with f.when(~is_null(get(handle, Handle.WEIGHTS, "ptr"))):
            release_weights(f)
        owned = Handle.VARIABLES, Handle.ARENA, Handle.OUTPUTS, Handle.OUTPUTS + 2
        for memory in (pool, *(get(handle, x, "ptr") for x in owned), handle):
            f.call("free", "void", [memory])
    f.do("ret void")
    return f


def _variable(module: BaselineModule, offsets: Mapping[State, int]) -> Function:
    f = CFunction(module, ["ptr", "ptr", "ptr", "ptr"])
    handle, wanted, data, size, _ = f.parameters
    is_missing = is_null(handle) | is_null(wanted) | is_null(data) | is_null(size)
    f.fail_if(is_missing, Status.INVALID_ARGUMENT, "an argument is NULL")
    for state, offset in offsets.items():
        if state.name:
            order = f.call("strcmp", "i32", [wanted, f.string(state.name)])
            with f.when(f.compare("eq", order, 0)):
                put(data, 0, f.at(get(handle, Handle.VARIABLES, "ptr"), "i8", offset))
                put(size, 0, state.initial.nbytes)
                f.leave(Status.OK)
    f.fail(Status.NOT_FOUND, "the model writes no variable '%s'", wanted)
    return f.finish()
