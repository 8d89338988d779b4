"""The value on the side of a `Switch` that was not taken."""

from __future__ import annotations

import enum
from typing import Final


class Dead(enum.Enum):
    DEAD = enum.auto()


DEAD: Final = Dead.DEAD
