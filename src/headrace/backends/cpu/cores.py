"""How many cores this process may use."""

from __future__ import annotations

import os
import sys

from headrace.backends.cpu.system.cores import count_cores


def usable_cores() -> int:
    return count_cores() if sys.platform == "linux" else os.cpu_count() or 1
