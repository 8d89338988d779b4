"""Writes a C library's files."""

from __future__ import annotations

import re
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from headrace import platforms
from headrace.aot import sources
from headrace.aot.library import library_code
from headrace.aot.lowering import Method, lower_signatures
from headrace.aot.systems import SYSTEMS
from headrace.backends.cpu.c_abi import cpu
from headrace.backends.cpu.target import Target, host_target
from headrace.errors import InvalidArgumentError
from headrace.formats.filesystem.drafts import replacing_in
from headrace.formats.saved_model.signature_def import SignatureDef
from headrace.runtime.session import Session


@dataclass
class Written:
    target: str
    system: str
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
    system: str = platforms.system.NAME,
) -> Written:
    """The files appear in `folder` all at once, and replace none of `inputs`."""
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name):
        raise InvalidArgumentError(f"the name must be a C identifier, not {name!r}")
    target = cpu.host_name() if target == "host" else target
    machine = cpu.target_named(target, system)
    kind = SYSTEMS[system]
    methods = lower_signatures(session, signatures, name)
    if session.settings.on_progress:
        session.settings.on_progress(f"compiling for {target}")
    # An old shared library goes also where no new one can be linked.
    shared_library = kind.shared_library.format(name=name)
    with replacing_in(folder, inputs, lambda file: file.name == shared_library) as draft:
        with (draft / f"{name}.weights").open("wb") as file:
            code = library_code(name, methods, machine, file, session.settings.numerics)
        (draft / kind.object_file.format(name=name)).write_bytes(code)
        (draft / f"{name}.h").write_text(sources.header(name, target, kind, methods), "utf-8")
        (draft / "example.c").write_text(sources.example(name, kind, methods[0]), "utf-8")
        not_linked = _link(draft, name, machine)
        files = sorted(folder / path.name for path in draft.iterdir())
    return Written(target, system, methods, files, not_linked)


def _link(folder: Path, name: str, target: Target) -> str | None:
    """Makes the shared library, or says why it cannot."""
    kind, host = SYSTEMS[target.system], host_target()
    is_native = (host.system, host.is_x86) == (target.system, target.is_x86)
    drivers = [x.format(machine=target.triple.split("-")[0]) for x in kind.cross_compilers]
    drivers = ["cc", "gcc", "clang", *drivers] if is_native else drivers
    if not drivers:
        return f"it can be linked only on such a machine, with {kind.title}"
    driver = next(filter(None, map(shutil.which, drivers)), None)
    if driver is None:
        return f"found no linker ({', '.join(drivers)})"
    words = kind.object_file, *kind.sharing, "-o", kind.shared_library, *kind.libraries
    options, library = [x.format(name=name) for x in words], kind.shared_library.format(name=name)
    done = subprocess.run([driver, *options], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        (folder / library).unlink(missing_ok=True)
        return f"{driver} failed: {done.stderr.strip()}"
    return None
