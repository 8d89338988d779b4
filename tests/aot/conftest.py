import contextlib
import io
import json
import platform
import runpy
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import tensorflow as tf

from headrace.cli import main

ROOT = Path(__file__).parents[2]
c_caller = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks" / "c_caller.py")))


def _tool(name):
    if sys.platform != "linux" or not shutil.which(name):
        pytest.skip(f"it needs {name}, on Linux")
    return name


@dataclass
class Library:
    folder: Path
    report: dict
    Error = c_caller.CallError

    @property
    def architecture(self):
        return "aarch64" if self.report["target"] == "aarch64" else "x86_64"

    def caller(self, *, threads=2, cpu=None, weights="model.weights"):
        """It runs under QEMU if `cpu` names one, or if the target is another architecture."""
        if self.report["system"] == "windows":
            c_caller.build(self.folder, [_tool("x86_64-w64-mingw32-gcc"), "-static"], "model.dll")
            command = [_tool("wine"), self.folder / "caller.exe", self.folder / weights]
            return c_caller.Caller(self.report, [*command, str(threads)])
        is_native = self.architecture == platform.machine()
        program = self.folder / "caller"
        if not program.exists():
            cross = f"{self.architecture}-linux-gnu-gcc"
            c_caller.build(self.folder, [_tool("cc")] if is_native else [_tool(cross), "-static"])
        emulator = []
        if cpu or not is_native:
            emulator = [_tool(f"qemu-{self.architecture}"), "-cpu", cpu or "max"]
        command = [*emulator, program, self.folder / weights, str(threads)]
        return c_caller.Caller(self.report, command)

    def run_c(self, source, *others, compiler=("cc", "-std=c99")):
        """Builds a program without a warning, runs it in the folder, and gives what it printed."""
        (self.folder / "main.c").write_text(source)
        each = (self, *others)
        objects = [path for library in each for path in library.folder.glob("*.o")]
        options = ["-Wall", "-Wextra", "-Werror", *(f"-I{library.folder}" for library in each)]
        build = [_tool(compiler[0]), *compiler[1:], *options, "main.c", *objects, "-lm", "-pthread"]
        subprocess.run(build, cwd=self.folder, check=True)
        done = subprocess.run(["./a.out"], cwd=self.folder, stdout=subprocess.PIPE, timeout=60)
        assert done.returncode == 0, done.stdout
        return done.stdout.decode()


def _compile(model, folder, *options):
    out, err = io.StringIO(), io.StringIO()
    redirected = contextlib.redirect_stdout(out), contextlib.redirect_stderr(err)
    with redirected[0], redirected[1], pytest.raises(SystemExit) as stop:
        main(["compile", str(model), "-o", str(folder), "--json", *options])
    return stop.value.code, out.getvalue(), err.getvalue()


@pytest.fixture(scope="session")
def tool():
    """Skips the test unless a program is installed."""
    return _tool


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    def run(model, *options, folder=None):
        folder = folder or tmp_path_factory.mktemp("library")
        status, out, err = _compile(model, folder, *options)
        assert status == 0, err
        return Library(folder, json.loads(out))

    return run


@pytest.fixture
def refusal(tmp_path):
    """The message of a compile that must fail, and write nothing."""

    def run(model, *options):
        status, _, err = _compile(model, tmp_path / "refused", *options)
        assert status == 1
        assert "InternalError" not in err
        assert not (tmp_path / "refused").exists()
        return err

    return run


@pytest.fixture(scope="session")
def save(tmp_path_factory):
    """Each keyword is a signature: a function, and then its inputs' specs."""

    def run(variables=(), **signatures):
        module, path = tf.Module(), tmp_path_factory.mktemp("model")
        module.kept = list(variables)
        concrete = {
            name: tf.function(function, autograph=False).get_concrete_function(*specs)
            for name, (function, *specs) in signatures.items()
        }
        tf.saved_model.save(module, str(path), concrete)
        return path

    return run
