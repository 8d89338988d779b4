"""Puts the content, the style and the script in one file that loads nothing else."""

from __future__ import annotations

import base64
import hashlib
import json
from pathlib import Path
from typing import Any

_FOLDER = Path(__file__).parent


def render(content: dict[str, Any]) -> str:
    style, script = ((_FOLDER / name).read_text("utf-8") for name in ("page.css", "page.js"))
    policy = f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}"
    # Names come from the model. With no "<" in it, the data cannot end its element.
    data = json.dumps(content, separators=(",", ":")).replace("<", "\\u003c")
    template = (_FOLDER / "page.html").read_text("utf-8")
    return template.format(policy=policy, style=style, script=script, data=data)


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
