"""What a kill would leave on disk at each step of a write."""

import shutil
import sys
import tempfile
from pathlib import Path

_STEPS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link", "os.symlink"}
_watchers = []


def _audit(event, _):
    if _watchers and event in _STEPS:
        watcher = _watchers.pop()  # copying makes steps of its own
        watcher()
        _watchers.append(watcher)


sys.addaudithook(_audit)


def states_during(write, folder):
    """Runs `write`, and gives a copy of `folder` from each step that changed it."""
    copies, states, seen = Path(tempfile.mkdtemp(dir=folder.parent)), [], set()

    def copy():
        state = frozenset((path, path.lstat()[:7]) for path in folder.rglob("*"))
        if state not in seen:
            seen.add(state)
            states.append(shutil.copytree(folder, copies / str(len(states)), symlinks=True))

    _watchers.append(copy)
    try:
        write()
    finally:
        _watchers.clear()
    return states


def contents(folder):
    """The files that a reader sees, by relative name."""
    files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in files.items() if ".headrace-" not in name}
