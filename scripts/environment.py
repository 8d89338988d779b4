"""Make a virtual environment for the project, with nothing but the standard library."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OLDEST_PYTHON = (3, 11)


def prepare(name: str, extra: str = "", also: Sequence[str] = ()) -> Path:
    """Install headrace into the environment `name` unless it is up to date. Returns its Python."""
    if sys.version_info < OLDEST_PYTHON:
        sys.exit("headrace needs Python {}.{} or later.".format(*OLDEST_PYTHON))
    folder = ROOT / name
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    stamp = folder / "headrace-installed.txt"
    fingerprint = _fingerprint(" ".join([extra, *also]))
    if python.exists() and stamp.exists() and stamp.read_text() == fingerprint:
        return python

    print(f"Setting up {name}. This happens once, and may take a few minutes.", file=sys.stderr)
    if uv := shutil.which("uv"):
        if not python.exists():
            _run_step(uv, "venv", "--quiet", "--clear", "--python", sys.executable, folder)
        install = [uv, "pip", "install", "--python", python]
    else:
        if python.exists():
            _run_step(python, "-m", "ensurepip")  # uv makes environments without pip
        else:
            _run_step(sys.executable, "-m", "venv", "--clear", folder)
        install = [python, "-m", "pip", "install", "--disable-pip-version-check"]
    package = f".[{extra}]" if extra else "."
    _run_step(*install, "--quiet", "--constraint", "constraints.txt", "--editable", package, *also)
    stamp.write_text(fingerprint)
    return python


def run(*command: str | Path) -> int:
    """Run a command in the project's root, and return its exit status."""
    try:
        return subprocess.run(command, cwd=ROOT, check=False).returncode
    except KeyboardInterrupt:
        return 130


def _run_step(*command: str | Path) -> None:
    if run(*command):
        sys.exit(f"The set-up failed at: {' '.join(map(str, command))}")


def _fingerprint(extra: str) -> str:
    # An editable install records where the project is, so moving it calls for a new one.
    digest = hashlib.sha256(f"{ROOT!a} {extra}".encode())
    for name in ("pyproject.toml", "constraints.txt"):
        digest.update((ROOT / name).read_bytes())
    return digest.hexdigest()
