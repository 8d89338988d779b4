"""The errors of a buggy routine, such as a bad index. Python and native code word them alike."""

from __future__ import annotations

from enum import Enum

from headrace.errors import InternalError


class Fault(Enum):
    INDEX = "a routine used index {} of {} elements"
    SLICE = "a routine took [{}:{}] of {} elements"
    LENGTH = "a routine asked for {} elements"
    SCALAR = "a routine was given {} elements for a scalar"
    DIVISION = "a routine divided an integer by zero"
    SHIFT = "a routine shifted by {} bits"
    STEP = "a routine's range has a step of zero"

    def error(self, *details: int) -> InternalError:
        return InternalError(self.value.format(*details))
