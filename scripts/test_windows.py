"""Run the tests that need no TensorFlow on Windows' Python, under Wine. Arguments go to pytest.

It needs wine, micromamba and uv, and keeps what they install in .venv-windows. With `--python`,
the other arguments go to that Python instead.
"""

from __future__ import annotations

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from environment import ROOT

FOLDER = ROOT / ".venv-windows"
PYTHON = "3.11"

_EXTRAS = "image", "serve", "tables", "text"
_FOR_TESTS = "hypothesis", "pytest", "pytest-xdist"
_CRAMJAM = "cramjam==2.8.3"  # later ones need a library of Windows' that Wine 8 lacks


def _tool(name: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=ROOT / ".venv" / "bin")


def _requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (x for extra in _EXTRAS for x in project["optional-dependencies"][extra])
    return [*project["dependencies"], *extras, *_FOR_TESTS]


def _install() -> None:
    requirements, stamp = _requirements(), FOLDER / "installed.txt"
    wanted = repr((ROOT, requirements, _CRAMJAM, (ROOT / "constraints.txt").read_text()))
    fingerprint = hashlib.sha256(wanted.encode()).hexdigest()
    if stamp.exists() and stamp.read_text() == fingerprint:
        return
    shutil.rmtree(FOLDER, ignore_errors=True)
    where = "--prefix", FOLDER / "python", "--channel", "conda-forge", "--platform", "win-64"
    create = _tool("micromamba"), "create", "--yes", "--quiet", *where, f"python={PYTHON}"
    subprocess.run(create, check=True)
    install = _tool("uv"), "pip", "install", "--quiet", "--target", FOLDER / "packages"
    install += "--python-platform", "x86_64-pc-windows-msvc", "--python-version", PYTHON
    subprocess.run([*install, "--constraint", ROOT / "constraints.txt", *requirements], check=True)
    subprocess.run([*install, _CRAMJAM], check=True)
    stamp.write_text(fingerprint)


def _windows_path(*paths: Path) -> str:
    return ";".join("Z:" + str(path).replace("/", "\\") for path in paths)


def main(arguments: list[str]) -> int:
    missing = [name for name in ("wine", "micromamba", "uv") if not _tool(name)]
    missing += ["an x86-64 processor"] * (platform.machine() != "x86_64")
    if missing:
        print(f"Skipped the tests for Windows, which need {' and '.join(missing)}.")
        return 0
    try:
        _install()
    except subprocess.CalledProcessError as problem:
        print(f"Skipped the tests for Windows, whose Python could not be installed: {problem}")
        return 0
    environment = os.environ | {
        "WINEPREFIX": str(FOLDER / "wine"),
        "WINEDEBUG": "-all",
        # No offer to download Mono or Gecko, and Microsoft's own C runtime, which conda brings.
        "WINEDLLOVERRIDES": "mscoree,mshtml=;ucrtbase=n,b",
        "WINEPATH": _windows_path(FOLDER / "python" / "Library" / "bin"),
        "PYTHONPATH": _windows_path(ROOT / "src", ROOT / "tests", FOLDER / "packages"),
        "PYTHONPYCACHEPREFIX": _windows_path(FOLDER / "bytecode"),
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONHASHSEED": "0",
    }
    pytest = ["-m", "pytest", "-p", "without_tensorflow", "--numprocesses=2"]
    arguments = arguments[1:] if arguments[:1] == ["--python"] else pytest + arguments
    # Under Wine, Python cannot start if its output is a plain file.
    with subprocess.Popen(
        [_tool("wine"), FOLDER / "python" / "python.exe", *arguments],
        cwd=ROOT,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        while chunk := process.stdout.read1():
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
    return process.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
