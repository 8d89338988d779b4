"""The part of `portable.py` that Linux and macOS have in common."""

from __future__ import annotations

from headrace.backends.cpu.system.raw import External, get, put, stack

thread_id = External("i64 @pthread_self()")
process_id = External("i32 @getpid()")
yield_core = External("i32 @sched_yield()")
lock = External("i32 @pthread_mutex_lock(ptr)")
unlock = External("i32 @pthread_mutex_unlock(ptr)")
wait = External("i32 @pthread_cond_wait(ptr, ptr)")
notify_all = External("i32 @pthread_cond_broadcast(ptr)")

open_file = External("i32 @open(ptr, i32, ...)")
close_file = External("i32 @close(i32)")
seek = External("i64 @lseek(i32, i64, i32)")
read = External("i64 @read(i32, ptr, i64)")

_clock_gettime = External("i32 @clock_gettime(i32, ptr)")
_getentropy = External("i32 @getentropy(ptr, i64)")
_usleep = External("i32 @usleep(i32)")
_attr_init = External("i32 @pthread_attr_init(ptr)")
_attr_setstacksize = External("i32 @pthread_attr_setstacksize(ptr, i64)")
_attr_destroy = External("i32 @pthread_attr_destroy(ptr)")
_create = External("i32 @pthread_create(ptr, ptr, ptr, ptr)")
_join = External("i32 @pthread_join(i64, ptr)")
_mutex_init = External("i32 @pthread_mutex_init(ptr, ptr)")
_cond_init = External("i32 @pthread_cond_init(ptr, ptr)")

_STACK_BYTES = 8 << 20  # glibc's default. macOS would give 512 KB, and musl 128 KB


def read_clock(clock: int) -> int:
    time = stack(2)
    put(time, 0, 0)
    put(time, 1, 0)
    _clock_gettime(clock, time)
    return get(time, 0) * 1_000_000_000 + get(time, 1)


def thread_time_step() -> int:
    return 1


def start_thread(function: int, argument: int) -> int:
    thread, attributes = stack(1), stack(8)
    _attr_init(attributes)
    _attr_setstacksize(attributes, _STACK_BYTES)
    failed = _create(thread, attributes, function, argument)
    _attr_destroy(attributes)
    return 0 if failed else get(thread, 0)


def join_thread(thread: int) -> None:
    _join(thread, 0)


def nap() -> None:
    _usleep(200)


def prepare_to_wait(mutex: int, condition: int) -> None:
    _mutex_init(mutex, 0)
    _cond_init(condition, 0)


def fill_at_random(address: int, size: int) -> bool:
    return _getentropy(address, size) == 0
