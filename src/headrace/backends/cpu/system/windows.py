"""`portable.py` on Windows, from kernel32 and the C runtime."""

from __future__ import annotations

from headrace.backends.cpu.system.libc import calloc, free, memcpy
from headrace.backends.cpu.system.raw import External, field, get, put, stack

thread_id = External("i32 @GetCurrentThreadId()")
process_id = External("i32 @GetCurrentProcessId()")
yield_core = External("i32 @SwitchToThread()")
lock = External("void @AcquireSRWLockExclusive(ptr)")
unlock = External("void @ReleaseSRWLockExclusive(ptr)")
notify_all = External("void @WakeAllConditionVariable(ptr)")

close_file = External("i32 @_close(i32)")
seek = External("i64 @_lseeki64(i32, i64, i32)")
read = External("i32 @_read(i32, ptr, i32)")
errno_location = External("ptr @_errno()")

_counter = External("i32 @QueryPerformanceCounter(ptr)")
_frequency = External("i32 @QueryPerformanceFrequency(ptr)")
_thread_times = External("i32 @GetThreadTimes(i64, ptr, ptr, ptr, ptr)")
_affinity = External("i32 @GetProcessAffinityMask(i64, ptr, ptr)")
_processor_count = External("i32 @GetActiveProcessorCount(i32)")
_create_thread = External("i64 @CreateThread(ptr, i64, ptr, ptr, i32, ptr)")
_wait_for = External("i32 @WaitForSingleObject(i64, i32)")
_close_handle = External("i32 @CloseHandle(i64)")
_sleep = External("void @Sleep(i32)")
_sleep_on = External("i32 @SleepConditionVariableSRW(ptr, ptr, i32, i32)")
_rand_s = External("i32 @rand_s(ptr)")
_open = External("i32 @_open(ptr, i32, ...)")

_THIS_PROCESS, _THIS_THREAD, _FOREVER, _ALL_GROUPS = -1, -2, -1, 0xFFFF
_STACK_BYTES, _ONLY_RESERVED = 8 << 20, 0x1_0000
_O_BINARY, _O_NOINHERIT = 0x8000, 0x80
_SECOND = 1_000_000_000


def now() -> int:
    record = stack(2)
    _counter(record)
    _frequency(field(record, 1))
    ticks, rate = get(record, 0), max(get(record, 1), 1)
    return ticks // rate * _SECOND + ticks % rate * _SECOND // rate


def thread_time() -> int:
    times = stack(4)
    if not _thread_times(_THIS_THREAD, times, field(times, 1), field(times, 2), field(times, 3)):
        return 0
    return 100 * (get(times, 2) + get(times, 3))


def thread_time_step() -> int:
    return _SECOND // 64


def count_cores() -> int:
    """A mask covers one group of 64 processors, so it counts only if it leaves some out."""
    masks, count = calloc(2, 8), _processor_count(_ALL_GROUPS)
    is_known = masks != 0 and _affinity(_THIS_PROCESS, masks, masks + 8) != 0
    if is_known and get(masks, 0) != get(masks, 1):
        count = 0
        for bit in range(64):
            count += (get(masks, 0) >> bit) & 1
    free(masks)
    return max(count, 1)


def start_thread(function: int, argument: int) -> int:
    return _create_thread(0, _STACK_BYTES, function, argument, _ONLY_RESERVED, 0)


def join_thread(thread: int) -> None:
    _wait_for(thread, _FOREVER)
    _close_handle(thread)


def nap() -> None:
    _sleep(1)


def prepare_to_wait(mutex: int, condition: int) -> None:
    """Zeros are all that they need."""


def wait(condition: int, mutex: int) -> None:
    _sleep_on(condition, mutex, _FOREVER, 0)


def prefer_huge_pages(address: int, size: int) -> None:
    """They need a privilege that programs seldom have."""


def fill_at_random(address: int, size: int) -> bool:
    word = stack(1)
    put(word, 0, 0)
    for start in range(0, size, 4):
        if _rand_s(word):
            return False
        memcpy(address + start, word, min(size - start, 4))
    return True


def open_to_read(path: int) -> int:
    return _open(path, _O_BINARY | _O_NOINHERIT)
