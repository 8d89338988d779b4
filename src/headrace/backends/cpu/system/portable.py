"""All that the run-time library takes from the operating system.

`linux.py`, `macos.py` and `windows.py` each define these names, and the target says which is used.
"""

from headrace.backends.cpu.system.raw import BySystem

# Clocks, in nanoseconds
now = BySystem("now")  # the clock of Python's `time.perf_counter_ns`
thread_time = BySystem("thread_time")  # how long this thread has run
thread_time_step = BySystem("thread_time_step")  # by how much that moves at once

# Threads. A mutex and a condition have 64 bytes each, which start as zeros.
count_cores = BySystem("count_cores")  # those that this process may use
start_thread = BySystem("start_thread")  # (function, argument) gives the thread, or 0
join_thread = BySystem("join_thread")
thread_id = BySystem("thread_id")  # as `threading.get_ident` gives it
process_id = BySystem("process_id")
yield_core = BySystem("yield_core")
nap = BySystem("nap")
prepare_to_wait = BySystem("prepare_to_wait")  # (mutex, condition)
lock = BySystem("lock")
unlock = BySystem("unlock")
wait = BySystem("wait")  # (condition, mutex)
notify_all = BySystem("notify_all")

# Memory
prefer_huge_pages = BySystem("prefer_huge_pages")  # (address, size)
fill_at_random = BySystem("fill_at_random")  # (address, size) says whether it did

# Files, as in POSIX
open_to_read = BySystem("open_to_read")
close_file = BySystem("close_file")
seek = BySystem("seek")
read = BySystem("read")
errno_location = BySystem("errno_location")
