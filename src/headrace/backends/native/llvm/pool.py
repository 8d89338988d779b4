"""The thread pool's code. It needs only pthreads, and its workers never enter Python.

Each thread starts on its own share of a job's tasks, so that it meets the same data from one job to
the next, and then helps with the others' shares. The caller waits only for workers that have
joined the job: one that is asleep, slow or lost in a fork holds nobody up.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from headrace.backends.native.llvm.assembler import Function, Module, Number, Reg
from headrace.backends.native.llvm.convention import flushing_subnormals
from headrace.backends.native.llvm.polling import call_watch

PARALLEL, WORKER, STOP = "headrace_parallel", "headrace_worker", "headrace_stop"


class Pool(IntEnum):
    """Byte offsets. What different threads write lies in different cache lines."""

    IS_TAKEN = 0
    GENERATION = 128  # odd while a job is open, and negative once the workers are to end
    KERNEL = 136
    ARGUMENTS = 144
    GRAIN = 152
    THREADS = 160
    JOINED = 256
    SLEEPERS = 384
    MUTEX = 512
    CONDITION = 640
    SHARES = 768


class Share(IntEnum):
    """Byte offsets in one thread's record, which is also its start routine's argument."""

    NEXT = 0
    END = 8
    POOL = 16
    NUMBER = 24
    SIZE = 128


_SPINS = 20_000  # about half a millisecond, which bridges the gap between two calls
_PIECES_PER_SHARE = 8


def emit_pool(module: Module) -> None:
    work = _work(module)
    module.export(PARALLEL, _parallel(module, work))
    module.export(WORKER, _worker(module, work))
    module.export(STOP, _stop(module))


def _field(base: Reg, offset: int) -> Reg:
    return base.f.at(base, "i8", int(offset))


def _get(base: Reg, offset: int, kind: str = "i64") -> Reg:
    return base.f.value(f"load atomic {kind}, {_field(base, offset)} seq_cst, align 8", kind)


def _update(op: str, base: Reg, offset: int, amount: Number) -> Reg:
    """Returns the old value."""
    f = base.f
    return f.value(f"atomicrmw {op} {_field(base, offset)}, {f.alike(amount)[0]} seq_cst", "i64")


def _share(pool: Reg, number: Reg) -> Reg:
    return pool.f.at(pool, "i8", number * int(Share.SIZE) + int(Pool.SHARES))


def _pause(f: Function) -> None:
    if f.target.is_x86:
        f.call("llvm.x86.sse2.pause", "void", [])
    elif f.target.is_arm:
        f.call("llvm.aarch64.isb", "void", ["i32 15"])


@contextmanager
def _forever(f: Function) -> Iterator[tuple[Reg, str]]:
    """Gives the count of turns so far, and the label that leaves the loop."""
    done = f.fresh("left")
    with f.loop(0, 1 << 62) as turns:
        yield turns.index, done
    f.jump(done)
    f.start(done)


def _leave_if(condition: Reg, label: str) -> None:
    stay = condition.f.fresh("stay")
    condition.f.branch(condition, label, stay)
    condition.f.start(stay)


def _work(module: Module) -> str:
    f = Function(module, ["ptr", "i64"])
    pool, number = f.parameters
    kernel, arguments = _get(pool, Pool.KERNEL, "ptr"), _get(pool, Pool.ARGUMENTS, "ptr")
    grain, threads = _get(pool, Pool.GRAIN), _get(pool, Pool.THREADS)
    with f.when(number < threads), f.loop(number, number + threads) as turn:
        share = _share(pool, f.select(turn.index < threads, turn.index, turn.index - threads))
        end = _get(share, Share.END)
        with _forever(f) as (_, done):
            _leave_if(_get(share, Share.NEXT) >= end, done)
            first = _update("add", share, Share.NEXT, grain)
            _leave_if(first >= end, done)
            stop = f.intrinsic("smin", first + grain, end)
            f.do(f"call void {kernel.name}({arguments}, {first}, {stop}, {number})")
    f.do("ret void")
    return module.add("work", f)


def _parallel(module: Module, work: str) -> Function:
    """`waiter` is the caller's context if a worker's task may never end, and otherwise null."""
    f = Function(module, ["ptr", "ptr", "ptr", "i64", "i64", "ptr"])
    pool, kernel, arguments, tasks, wanted, waiter = f.parameters
    threads = f.intrinsic("smin", wanted, tasks)
    _leave_if(threads < 2, "alone")
    _leave_if(f.compare("ne", _update("xchg", pool, Pool.IS_TAKEN, 1), 0), "alone")
    grain = f.intrinsic("smax", f.binary("udiv", tasks, threads * _PIECES_PER_SHARE), 1)
    job = {Pool.KERNEL: kernel, Pool.ARGUMENTS: arguments, Pool.GRAIN: grain, Pool.THREADS: threads}
    with f.loop(0, threads) as each:
        for offset, number in (Share.NEXT, each.index), (Share.END, each.index + 1):
            f.store(
                f.binary("udiv", tasks * number, threads), _field(_share(pool, each.index), offset)
            )
    for position, value in job.items():
        f.store(value, _field(pool, position))
    _update("add", pool, Pool.GENERATION, 1)
    _wake_sleepers(pool)
    f.do(f"call void {work}({pool}, i64 0)")
    _update("add", pool, Pool.GENERATION, 1)
    with _forever(f) as (turns, done):
        _leave_if(f.compare("eq", _get(pool, Pool.JOINED), 0), done)
        _pause(f)
        with f.when(turns > _SPINS // 4):
            f.call("sched_yield", "i32", [])
            with f.when(f.value(f"icmp ne {waiter}, null", "i1")):
                call_watch(waiter)
    f.do(f"store atomic i64 0, {pool} release, align 8")
    f.do("ret void")
    f.start("alone")
    f.do(f"call void {kernel.name}({arguments}, i64 0, {tasks}, i64 0)")
    f.do("ret void")
    return f


def _wake_sleepers(pool: Reg) -> None:
    f = pool.f
    with f.when(_get(pool, Pool.SLEEPERS) > 0):
        f.call("pthread_mutex_lock", "i32", [_field(pool, Pool.MUTEX)])
        f.call("pthread_cond_broadcast", "i32", [_field(pool, Pool.CONDITION)])
        f.call("pthread_mutex_unlock", "i32", [_field(pool, Pool.MUTEX)])


def _stop(module: Module) -> Function:
    """Makes the workers of an idle pool return."""
    f = Function(module, ["ptr"])
    _update("xchg", f.parameters[0], Pool.GENERATION, -2)
    _wake_sleepers(f.parameters[0])
    f.do("ret void")
    return f


def _worker(module: Module, work: str) -> Function:
    f = Function(module, ["ptr"], "ptr")
    pool, number = _get(f.parameters[0], Share.POOL, "ptr"), _get(f.parameters[0], Share.NUMBER)
    with flushing_subnormals(f), f.loop(0, 1 << 62, 1, [f.const(0)]) as jobs:
        _wait_for_change(pool, jobs.values[0])
        generation = _get(pool, Pool.GENERATION)
        _leave_if(generation < 0, "stopped")
        with f.when(f.cast("trunc", generation, "i1")):
            # It joins and then looks again: either it sees the job closed, or the caller sees it.
            _update("add", pool, Pool.JOINED, 1)
            with f.when(f.compare("eq", _get(pool, Pool.GENERATION), generation)):
                f.do(f"call void {work}({pool}, {number})")
            _update("sub", pool, Pool.JOINED, 1)
        jobs.values = [generation]
    f.jump("stopped")
    f.start("stopped")
    f.do("ret ptr null")
    return f


def _wait_for_change(pool: Reg, seen: Reg) -> None:
    f = pool.f
    mutex, condition = _field(pool, Pool.MUTEX), _field(pool, Pool.CONDITION)
    with _forever(f) as (turns, done):
        _leave_if(f.compare("ne", _get(pool, Pool.GENERATION), seen), done)
        _pause(f)
        with f.when(turns > _SPINS):
            f.call("pthread_mutex_lock", "i32", [mutex])
            _update("add", pool, Pool.SLEEPERS, 1)
            with f.when(f.compare("eq", _get(pool, Pool.GENERATION), seen)):
                f.call("pthread_cond_wait", "i32", [condition, mutex])
            _update("sub", pool, Pool.SLEEPERS, 1)
            f.call("pthread_mutex_unlock", "i32", [mutex])
