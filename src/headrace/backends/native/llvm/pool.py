"""The thread pool's code. It needs only pthreads, and its workers never enter Python.

A job's tasks are divided into a share for each thread, and each share into pieces. A thread starts
on its own share, so that it meets the same data from one job to the next, and then helps with the
others. The caller waits only for pieces that are running: a worker that is asleep, slow or lost in
a fork holds nobody up.

A cache line can take over 100 ns to change cores, so a small job moves only three: the job, its
arguments, and the worker's progress.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

from headrace.backends.native.llvm.assembler import Function, Module, Number, Reg
from headrace.backends.native.llvm.convention import flushing_subnormals
from headrace.backends.native.llvm.polling import call_watch

PARALLEL, WORKER, STOP = "headrace_parallel", "headrace_worker", "headrace_stop"


class Pool(IntEnum):
    """Byte offsets. What different threads write lies in different cache lines."""

    IS_TAKEN = 0
    TICKET = 128  # see `_Ticket`; negative once the workers are to end
    KERNEL = 136
    ARGUMENTS = 144
    TASKS = 152
    SLEEPERS = 384
    MUTEX = 512
    CONDITION = 640
    SHARES = 768


class Share(IntEnum):
    """Byte offsets in one thread's record, which is also its start routine's argument."""

    PROGRESS = 0  # the last job's number, how many of its pieces were taken, and how many run now
    POOL = 16
    NUMBER = 24
    SIZE = 128


_SPINS = 20_000  # about half a millisecond, which bridges the gap between two calls
_CYCLES_PER_PIECE, _MAX_PIECES = 4000, 32
_FIELD_BITS = 10
_FIELD = (1 << _FIELD_BITS) - 1
_ONE_TAKEN = 1 << _FIELD_BITS
_ONE_JOB = 1 << 2 * _FIELD_BITS


class _Ticket(NamedTuple):
    """One word, so that a worker never sees parts of two jobs."""

    job: Reg
    """Its number, in the high bits."""
    threads: Reg
    pieces: Reg

    @classmethod
    def of(cls, word: Reg) -> _Ticket:
        return cls(word & -_ONE_JOB, (word >> _FIELD_BITS) & _FIELD, word & _FIELD)

    @property
    def all_taken(self) -> Reg:
        """A share's progress once its last piece is done. It is no less while that one runs."""
        return self.job + self.pieces * _ONE_TAKEN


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
    """Runs pieces of `count` shares, from this thread's own on."""
    f = Function(module, ["ptr", "i64", "i64", "i64"])
    pool, word, number, count = f.parameters
    ticket = _Ticket.of(word)
    with f.loop(number, number + count) as turn:
        owner = f.select(turn.index < ticket.threads, turn.index, turn.index - ticket.threads)
        share = _share(pool, owner)
        with _forever(f) as (_, done):
            seen = _get(share, Share.PROGRESS)
            progress = f.intrinsic("smax", seen, ticket.job)
            _leave_if(progress >= ticket.all_taken, done)
            with f.when(_exchange(share, seen, progress + _ONE_TAKEN + 1)):
                # The caller now waits for this piece, so the job's fields stay as they are.
                piece = owner * ticket.pieces + ((progress >> _FIELD_BITS) & _FIELD)
                tasks, pieces = _get(pool, Pool.TASKS), ticket.threads * ticket.pieces
                first, end = (f.binary("udiv", tasks * i, pieces) for i in (piece, piece + 1))
                kernel, arguments = (
                    _get(pool, Pool.KERNEL, "ptr"),
                    _get(pool, Pool.ARGUMENTS, "ptr"),
                )
                f.do(f"call void {kernel.name}({arguments}, {first}, {end}, {number})")
                _update("sub", share, Share.PROGRESS, 1)
    f.do("ret void")
    return module.add("work", f)


def _exchange(share: Reg, old: Reg, new: Reg) -> Reg:
    """Whether the progress was still `old`."""
    f = share.f
    pair = f.value(
        f"cmpxchg {_field(share, Share.PROGRESS)}, {old}, {new} seq_cst seq_cst", "{i64, i1}"
    )
    return f.value(f"extractvalue {pair}, 1", "i1")


def _parallel(module: Module, work: str) -> Function:
    """`waiter` is the caller's context if a worker's task may never end, and otherwise null."""
    f = Function(module, ["ptr", "ptr", "ptr", "i64", "i64", "i64", "ptr"])
    pool, kernel, arguments, tasks, wanted, cycles, waiter = f.parameters
    threads = f.intrinsic("smin", wanted, tasks)
    _leave_if(threads < 2, "alone")
    _leave_if(f.compare("ne", _update("xchg", pool, Pool.IS_TAKEN, 1), 0), "alone")
    worthwhile = f.binary("udiv", cycles, threads * _CYCLES_PER_PIECE) + 1
    pieces = f.intrinsic("umin", worthwhile, f.binary("udiv", tasks + threads - 1, threads))
    job = _Ticket.of(_get(pool, Pool.TICKET)).job + _ONE_JOB
    word = job + (threads << _FIELD_BITS) + f.intrinsic("umin", pieces, _MAX_PIECES)
    for position, value in (Pool.KERNEL, kernel), (Pool.ARGUMENTS, arguments), (Pool.TASKS, tasks):
        f.do(f"store atomic {value}, {_field(pool, position)} monotonic, align 8")
    _update("xchg", pool, Pool.TICKET, word)
    _wake_sleepers(pool)
    f.do(f"call void {work}({pool}, {word}, i64 0, {threads})")
    with f.loop(0, threads) as each, _forever(f) as (turns, done):
        progress = _get(_share(pool, each.index), Share.PROGRESS)
        _leave_if(f.compare("eq", progress, _Ticket.of(word).all_taken), done)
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
    _update("xchg", f.parameters[0], Pool.TICKET, -2)
    _wake_sleepers(f.parameters[0])
    f.do("ret void")
    return f


def _worker(module: Module, work: str) -> Function:
    f = Function(module, ["ptr"], "ptr")
    pool, number = _get(f.parameters[0], Share.POOL, "ptr"), _get(f.parameters[0], Share.NUMBER)
    with flushing_subnormals(f), f.loop(0, 1 << 62, 1, [f.const(0)]) as jobs:
        _wait_for_change(pool, jobs.values[0])
        word = _get(pool, Pool.TICKET)
        _leave_if(word < 0, "stopped")
        ticket = _Ticket.of(word)
        with f.when(number < ticket.threads):
            arguments = _get(pool, Pool.ARGUMENTS, "ptr")
            f.call("llvm.prefetch.p0", "void", [arguments, "i32 0", "i32 3", "i32 1"])
            # A look at another's share costs its owner a cache miss, which a small job would feel.
            count = f.select(ticket.pieces > 1, ticket.threads, 1)
            f.do(f"call void {work}({pool}, {word}, {number}, {count})")
        jobs.values = [word]
    f.jump("stopped")
    f.start("stopped")
    f.do("ret ptr null")
    return f


def _wait_for_change(pool: Reg, seen: Reg) -> None:
    f = pool.f
    mutex, condition = _field(pool, Pool.MUTEX), _field(pool, Pool.CONDITION)
    with _forever(f) as (turns, done):
        _leave_if(f.compare("ne", _get(pool, Pool.TICKET), seen), done)
        _pause(f)
        with f.when(turns > _SPINS):
            f.call("pthread_mutex_lock", "i32", [mutex])
            _update("add", pool, Pool.SLEEPERS, 1)
            with f.when(f.compare("eq", _get(pool, Pool.TICKET), seen)):
                f.call("pthread_cond_wait", "i32", [condition, mutex])
            _update("sub", pool, Pool.SLEEPERS, 1)
            f.call("pthread_mutex_unlock", "i32", [mutex])
