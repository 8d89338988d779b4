"""Writes a C library's files."""

from __future__ import annotations

import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from headrace.aot import sources
from headrace.aot.library import library_code
from headrace.aot.lowering import Method, lower_signatures
from headrace.backends.cpu.c_abi import cpu
from headrace.errors import InvalidArgumentError
from headrace.formats.filesystem.drafts import replacing_in
from headrace.formats.saved_model.signature_def import SignatureDef
from headrace.runtime.session import Session


@dataclass
class Written:
    target: str
    methods: list[Method]
    files: list[Path]
    not_linked: str | None
    """Why there is no shared library."""


def write_library(
    session: Session,
    signatures: Mapping[str, SignatureDef],
    folder: Path,
    name: str = "model",
    target: str = "host",
    inputs: Iterable[Path] = (),
) -> Written:
    """The files appear in `folder` all at once, and replace none of `inputs`."""
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name):
        raise InvalidArgumentError(f"the name must be a C identifier, not {name!r}")
    target = cpu.host_name() if target == "host" else target
    machine = cpu.target_named(target)
    methods = lower_signatures(session, signatures, name)
    if session.settings.on_progress:
        session.settings.on_progress(f"compiling for {target}")
    # An old shared library goes also where no new one can be linked.
    with replacing_in(folder, inputs, lambda file: file.name == f"lib{name}.so") as draft:
        with (draft / f"{name}.weights").open("wb") as file:
            code = library_code(name, methods, machine, file, session.settings.numerics)
        (draft / f"{name}.o").write_bytes(code)
        (draft / f"{name}.h").write_text(sources.header(name, target, methods))
        (draft / "example.c").write_text(sources.example(name, methods[0]))
        not_linked = _link(draft, name, machine.triple.split("-")[0])
        files = sorted(folder / path.name for path in draft.iterdir())
    return Written(target, methods, files, not_linked)


def _link(folder: Path, name: str, architecture: str) -> str | None:
    """Makes the shared library, or says why it cannot."""
    is_native = sys.platform == "linux" and platform.machine() == architecture
    drivers = [*(("cc", "gcc", "clang") if is_native else ()), f"{architecture}-linux-gnu-gcc"]
    driver = next(filter(None, map(shutil.which, drivers)), None)
    if driver is None:
        return f"found no linker ({', '.join(drivers)})"
    library = f"lib{name}.so"
    options = ["-shared", f"-Wl,-soname,{library}", "-o", library, f"{name}.o", "-lm", "-pthread"]
    done = subprocess.run([driver, *options], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        (folder / library).unlink(missing_ok=True)
        return f"{driver} failed: {done.stderr.strip()}"
    return None
