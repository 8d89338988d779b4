"""Run the tests, after setting up .venv if need be. Any arguments go to pytest."""

import os
import sys

import environment

if __name__ == "__main__":
    python = environment.prepare(".venv", extra="dev")
    os.environ.setdefault("PYTHONHASHSEED", "0")  # so that a failure can be repeated
    sys.exit(environment.run(python, "-m", "pytest", "--numprocesses=2", *sys.argv[1:]))
